"""`tpcomm bench host-time`."""

from typing import Annotated

import typer

from tpcomm.bench import host_time
from tpcomm.bench.report import Report
from tpcomm.cli import job, options
from tpcomm.cli.bench.output import Csv, Json, Output, Plot, progress
from tpcomm.communicator import Communicator
from tpcomm.startup import DEFAULT_TIMEOUT


def command(
    bursts: Annotated[
        int, typer.Option(min=1, max=100_000, help="Bursts of calls timed for each contender.")
    ] = 20,
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
    ranks: options.Ranks = None,
    backend: options.Backend = "auto",
    rendezvous: options.Rendezvous = None,
    device: options.Device = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Time how long small collectives keep the host. On a GPU, that leaves out their running."""

    def measure(comm: Communicator) -> Report:
        return host_time.run(comm, progress(comm, host_time.COLLECTIVES, str), bursts)

    job.run_job(
        Output(json, csv, plot).reporting(measure),
        ranks=ranks,
        backend=backend,
        rendezvous=rendezvous,
        device=device,
        timeout=timeout,
    )
