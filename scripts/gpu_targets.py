"""Holds the figures that gpu_check.py has gathered against their targets."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

Results = Callable[[str], Any]  # of a step, by its name


class Target(NamedTuple):
    name: str
    measure: Callable[[Results], float]
    at_least: float | None = None
    at_most: float | None = None
    is_speed: bool = True  # a speed is set for an H100, so missing it does not fail the check


def _row(report: dict, case: str, contender: str) -> dict:
    """The first row whose case and contender begin so."""
    rows = (row for row in report["rows"] if row["case"].startswith(case))
    return next(row for row in rows if row["contender"].startswith(contender))


def _time_ratio(step: str, case: str, first: str, second: str) -> Callable[[Results], float]:
    def measure(results: Results) -> float:
        a, b = (_row(results(step), case, name)["timing"]["median_s"] for name in (first, second))
        return a / b

    return measure


def _metric(step: str, case: str, contender: str, name: str) -> Callable[[Results], float]:
    return lambda results: _row(results(step), case, contender)["metrics"][name]


def _loss_gap(results: Results) -> float:
    pairs = zip(results("finetune nccl"), results("finetune gloo"), strict=True)
    gaps = [abs(nccl["loss"] / gloo["loss"] - 1) for nccl, gloo in pairs]
    return max(gaps, key=lambda gap: (gap != gap, gap))  # NaN is the worst


def _loss_fall(results: Results) -> float:
    first, *_, last = results("finetune nccl")
    return last["loss"] / first["loss"]


def _step_speedup(results: Results) -> float:
    gloo, nccl = (
        statistics.median(step["seconds"] for step in results(f"finetune {backend}")[2:])
        for backend in ("gloo", "nccl")
    )
    return gloo / nccl


_PEER, _LARGE, _SMALL = "bench peer-kernels", "Llama-3 70B down", "Llama-3 8B output"
_SHORT = _metric("bench llama", "decode after 32", "tpcomm", "of_limit_percent")
_LONG = _metric("bench llama", "decode after 4096", "tpcomm", "of_limit_percent")
_SHORT_RATE = _metric("bench llama", "decode after 32", "tpcomm", "tokens_per_s")
_RATE_BY_DEFINITIONS = _metric(
    "bench llama by definitions", "decode after 32", "tpcomm", "tokens_per_s"
)

TARGETS = (
    Target(
        "fine-tune: largest relative gap of NCCL's and gloo's losses", _loss_gap, None, 1e-3, False
    ),
    Target("fine-tune: last loss over first", _loss_fall, None, 0.99, False),
    Target("fine-tune: gloo's step time over NCCL's", _step_speedup),
    Target(
        "host time of all_reduce, over torch.distributed's",
        _time_ratio("bench host-time", "all_reduce", "tpcomm", "torch"),
        at_most=0.5,
    ),
    Target(
        "fused 8192 x 28672: percent of copy bandwidth",
        _metric(_PEER, _LARGE, "fused", "of_copy_percent"),
        at_least=85,
    ),
    Target(
        "fused 8192 x 28672: speed over cuBLAS, all_reduce, add",
        _time_ratio(_PEER, _LARGE, "cuBLAS, all_reduce", "fused"),
        at_least=1,
    ),
    Target(
        "fused 4096 x 4096: speed over cuBLAS, all_reduce, add",
        _time_ratio(_PEER, _SMALL, "cuBLAS, all_reduce", "fused"),
        at_least=1.2,
    ),
    Target("8B decode: percent of the bandwidth limit", _SHORT, at_least=85),
    Target(
        "8B decode: that share after 4,096 tokens, over the share after 32",
        lambda results: _LONG(results) / _SHORT(results),
        at_least=0.9,
    ),
    Target(
        "8B decode: speed over transformers",
        _time_ratio("bench llama", "decode after 32", "transformers", "tpcomm"),
    ),
    Target(
        "8B decode: speed over the torch definitions",
        lambda results: _SHORT_RATE(results) / _RATE_BY_DEFINITIONS(results),
    ),
)


def judge(results: Results) -> list[dict[str, Any]]:
    """For each target its value, or None if its step left none, and whether that meets it."""
    judged = []
    for name, measure, at_least, at_most, is_speed in TARGETS:
        value: float | None
        met: bool | None
        try:
            value = measure(results)
        except (TypeError, LookupError, ValueError, StopIteration, ZeroDivisionError):
            value = met = None
        else:
            met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        bounds = {"at_least": at_least, "at_most": at_most, "is_speed": is_speed}
        judged.append({"name": name, "value": value, **bounds, "met": met})
    return judged
