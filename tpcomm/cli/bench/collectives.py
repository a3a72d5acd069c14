"""`tpcomm bench all-reduce` and the other collectives. The short flags are nccl-tests'."""

import re
from typing import Annotated

import torch
import typer

from tpcomm.bench import collectives
from tpcomm.bench.differentiable import DifferentiableCase
from tpcomm.bench.report import Report
from tpcomm.cli.bench.output import Measure, Seconds, progress
from tpcomm.communicator import Communicator

_MAX_BYTES = 64 << 30
_DTYPES = {
    "float64": ("fp64", "double"),
    "float32": ("fp32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "half"),
    "int64": (),
    "int32": (),
    "int8": (),
    "uint8": (),
}


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([KMG])I?)?B?", str(text).strip().upper())
    size = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else 0
    if not 1 <= size <= _MAX_BYTES:
        raise typer.BadParameter(f"{text!r} is not a size from 1 to 64G, such as 512, 4K or 16M")
    return size


def _parse_dtype(text: str) -> torch.dtype:
    for name, others in _DTYPES.items():
        if text in (name, *others):
            return getattr(torch, name)
    raise typer.BadParameter(f"{text!r} is not one of {', '.join(_DTYPES)}")


def prepare(
    context: typer.Context,
    smallest: Annotated[
        str, typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size.")
    ] = "4K",
    largest: Annotated[
        str | None,
        typer.Option("-e", "--maxbytes", metavar="SIZE", help="The last size. By default 64M."),
    ] = None,
    factor: Annotated[
        int, typer.Option("-f", "--stepfactor", min=2, help="From one size to the next.")
    ] = 4,
    dtype: Annotated[
        str, typer.Option("-d", "--dtype", "--datatype", metavar="DTYPE", help=", ".join(_DTYPES))
    ] = "float32",
    op: Annotated[
        str, typer.Option("-o", "--op", metavar="OP", help=", ".join(collectives.OPS))
    ] = "sum",
    grad: Annotated[
        bool, typer.Option("--grad", help="Time the differentiable op. For all-reduce's sum only.")
    ] = False,
    seconds: Seconds = 0.5,
) -> Measure:
    sizes, element = [_parse_bytes(smallest)], _parse_dtype(dtype)
    last = _parse_bytes(largest) if largest else max(64 << 20, sizes[0])
    if last < sizes[0]:
        raise typer.BadParameter(f"-e {largest} is less than -b {smallest}")
    if op not in collectives.OPS:
        raise typer.BadParameter(f"{op!r} is not one of {', '.join(collectives.OPS)}")
    name = str(context.command.name)
    if grad and (name, op, element.is_floating_point) != ("all-reduce", "sum", True):
        raise typer.BadParameter("--grad times the sum of floating-point tensors, by all-reduce")
    case = DifferentiableCase if grad else collectives.Case
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)

    def measure(comm: Communicator) -> Report:
        shown = progress(comm, sizes, collectives.size_name)
        return collectives.run(comm, name, shown, element, op, seconds, case)

    return measure
