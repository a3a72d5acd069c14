"""How long a collective keeps the host before it returns, which bounds a launch-bound GPU job."""

import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from tpcomm.bench import baselines
from tpcomm.bench.measure import Contender, summarise, verified
from tpcomm.bench.report import Report, Row
from tpcomm.communicator import Communicator

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")

_ELEMENTS = 1024
_BURST = 32  # calls between two waits for the GPU: too few to fill its launch queue


def _contenders(comm: Communicator, collective: str) -> list[Contender]:
    shape, rank = (comm.size, comm.size * _ELEMENTS), comm.rank
    inputs = torch.randint(1000, shape, generator=torch.Generator().manual_seed(0)).float()
    inputs = inputs.to(comm.device)
    whole, part = torch.empty_like(inputs[0]), torch.empty_like(inputs[0, :_ELEMENTS])
    calls: dict[str, tuple[Callable, Callable, Tensor, Tensor]] = {
        "all_reduce": (
            lambda: comm.all_reduce_(whole),
            lambda: dist.all_reduce(whole),
            whole,
            inputs.sum(0),
        ),
        "broadcast": (
            lambda: comm.broadcast_(whole, 0),
            lambda: dist.broadcast(whole, 0),
            whole,
            inputs[0],
        ),
        "all_gather": (
            lambda: comm.all_gather(part, out=whole),
            lambda: baselines.all_gather(whole, part),
            whole,
            inputs[:, :_ELEMENTS].flatten(),
        ),
        "reduce_scatter": (
            lambda: comm.reduce_scatter(whole, out=part),
            lambda: baselines.reduce_scatter(part, whole),
            part,
            inputs.sum(0).chunk(comm.size)[rank],
        ),
    }
    ours, torchs, result, expected = calls[collective]

    def prepare() -> None:
        whole.copy_(inputs[rank])
        part.copy_(inputs[rank, :_ELEMENTS])

    def is_right(_: object) -> bool:
        return torch.equal(result, expected)

    return [
        Contender("tpcomm", ours, is_right, prepare),
        Contender(baselines.torch_name(comm), torchs, is_right, prepare, is_baseline=True),
    ]


def _time_burst(comm: Communicator, contender: Contender) -> float:
    contender.prepare()
    comm.synchronize()
    comm.barrier()
    run, started = contender.run, time.perf_counter()
    for _ in range(_BURST):
        run()
    seconds = (time.perf_counter() - started) / _BURST
    comm.synchronize()
    return seconds


def run(comm: Communicator, collectives: Iterable[str], bursts: int) -> Report:
    """Each sample is the mean of a burst, on its slowest rank. Contenders take turns."""
    report = Report("host-time", {"elements": _ELEMENTS, "burst": _BURST})
    with baselines.torch_distributed(comm):
        for collective in collectives:
            contenders = verified(comm, _contenders(comm, collective), report.skipped)
            turns = [[_time_burst(comm, each) for each in contenders] for _ in range(1 + bursts)]
            slowest = comm.all_reduce_(torch.tensor(turns[1:], dtype=torch.float64), "max")
            for contender, samples in zip(contenders, slowest.T, strict=True):
                report.rows.append(Row(collective, contender.name, summarise(samples)))
    return report
