"""All-reduce across two hosts with two ranks each: `auto` against flat gloo, ours and torch's.

The hosts are network namespaces, so the four ranks share this machine's cores and the link costs
only CPU time. As root, from the top of the repository:

python -m benchmarks.two_hosts
"""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from tests.hosts import network
from tests.hosts.jobs import run_on
from tpcomm import Communicator
from tpcomm.bench import baselines, machine, table
from tpcomm.bench.collectives import Case, size_name
from tpcomm.bench.measure import Contender, compare, verified
from tpcomm.bench.report import Report, Row

SIZES = (4 << 10, 1 << 20, 16 << 20)
SECONDS = 1.0
COUNTED_CALLS = 8


def link_bytes(comm: Communicator, contender: Contender, host: network.Host) -> float:
    """For one call, in both directions, with headers."""
    before = host.bytes_over_cable()
    comm.barrier()
    for _ in range(COUNTED_CALLS):
        contender.run()
    comm.barrier()
    sent = host.bytes_over_cable() - before
    comm.barrier()
    return sent / COUNTED_CALLS


def measure(start: Callable[..., Communicator], host: network.Host) -> Report:
    with start() as comm, start(backend="gloo") as flat, baselines.torch_distributed(comm):
        report = Report("all-reduce", {"dtype": "float32"}, machine=machine.describe(comm))
        for size in SIZES:
            auto, on_torch = Case(comm, "all-reduce", size, torch.float32).contenders(None)
            gloo, _ = Case(flat, "all-reduce", size, torch.float32).contenders(None)
            named = [replace(auto, name="auto"), replace(gloo, name="gloo"), on_torch]
            contenders = verified(comm, named, report.skipped)
            timings = compare(comm, contenders, SECONDS)
            for each in contenders:
                metrics = {"link_bytes": link_bytes(comm, each, host)}
                report.rows.append(Row(size_name(size), each.name, timings[each.name], metrics))
        return report


def main() -> None:
    if reason := network.obstacle():
        sys.exit(reason)
    with network.two_hosts() as (alpha, beta):
        reports = run_on([alpha, alpha, beta, beta], lambda rank, start: measure(start, alpha))
    table.show(reports[0])


if __name__ == "__main__":
    main()
