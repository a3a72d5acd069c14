"""`tpcomm bench host-time`."""

from typing import Annotated

import typer

from tpcomm.bench import host_time
from tpcomm.bench.report import Report
from tpcomm.cli.bench.output import Measure, progress
from tpcomm.communicator import Communicator


def prepare(
    bursts: Annotated[
        int, typer.Option(min=1, max=100_000, help="Bursts of calls timed for each contender.")
    ] = 20,
) -> Measure:
    """Time how long small collectives keep the host. On a GPU, that leaves out their running."""

    def measure(comm: Communicator) -> Report:
        return host_time.run(comm, progress(comm, host_time.COLLECTIVES, str), bursts)

    return measure
