"""`tpcomm doctor`: report what the job runs on, and try each backend."""

import json
from typing import Annotated

import typer

from tpcomm import startup
from tpcomm.cli import failures, job
from tpcomm.cli.options import Backend, Device, Ranks, Rendezvous, Timeout
from tpcomm.doctor.examination import Options, Report, examine
from tpcomm.doctor.text import print_report


def command(
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as one line of JSON.")
    ] = False,
    ranks: Ranks = None,
    backend: Backend = "auto",
    rendezvous: Rendezvous = None,
    device: Device = None,
    timeout: Timeout = 30.0,
) -> None:
    """Show the build, the hosts and which backends work. Fails if the chosen backend does."""
    startup.check_settings(backend, device, timeout)
    options = Options(backend, rendezvous, device, timeout)

    def publish(report: Report) -> None:
        if report["rank"] != 0:
            if not report["ok"]:  # an exit now could make the launcher end rank 0 unheard
                failures.let_lower_ranks_speak()
            if report["failure"] is None:  # then rank 0 knows all that this rank does
                return
        if as_json:
            print(json.dumps(report), flush=True)
        else:
            print_report(report)

    def rank_main(is_first: job.IsFirst) -> int:
        try:
            if examine(options, publish)["ok"]:
                return 0
        except KeyboardInterrupt:
            return job.INTERRUPTED
        if is_first is not None:
            is_first()  # the failure is reported, so `-n` need not wait for the other ranks
        return 1

    mpirun = job.needs_mpirun(backend, rendezvous)
    job.on_each_rank(rank_main, ranks=ranks, mpirun=mpirun, grace=timeout)
