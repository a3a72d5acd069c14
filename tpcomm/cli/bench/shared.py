"""The options that the benchmarks have in common, and the job that they start."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tpcomm.cli import job, options
from tpcomm.cli.bench.output import Csv, Json, Measure, Output, Plot
from tpcomm.startup import DEFAULT_TIMEOUT


def benchmark(prepare: Callable[..., Measure], *, prefer_mpirun: bool = False) -> Callable:
    """A command with `prepare`'s options and the shared ones.

    `prepare` checks its options before any rank starts, and gives what each rank is to run.
    """

    def command(
        *,
        json: Json = None,
        csv: Csv = None,
        plot: Plot = None,
        ranks: options.Ranks = None,
        backend: options.Backend = "auto",
        rendezvous: options.Rendezvous = None,
        device: options.Device = None,
        timeout: options.Timeout = DEFAULT_TIMEOUT,
        **own: Any,
    ) -> None:
        job.run_job(
            Output(json, csv, plot).reporting(prepare(**own)),
            ranks=ranks,
            backend=backend,
            rendezvous=rendezvous,
            device=device,
            timeout=timeout,
            prefer_mpirun=prefer_mpirun,
        )

    *shared, _ = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(prepare).parameters.values(), *shared]
    functools.update_wrapper(command, prepare)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
