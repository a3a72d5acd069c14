"""The options that several commands take."""

from typing import Annotated, Any

import torch
import typer

from tpcomm.kernels.quantized import check_format
from tpcomm.transports.backends import BACKENDS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LOCAL_RANKS = 256

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_PANEL = "Job"


def _parse_dtype(name: str | torch.dtype) -> torch.dtype:
    if isinstance(name, torch.dtype):
        return name
    if name not in _DTYPES:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _parse_format(name: str) -> str:
    try:
        return check_format(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _job_option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=_PANEL, **settings)


Ranks = Annotated[
    int | None,
    _job_option(
        "-n",
        "--ranks",
        min=1,
        max=MAX_LOCAL_RANKS,
        metavar="N",
        help="Start N ranks on this host. Without it: the launcher's job, or one rank.",
    ),
]
Backend = Annotated[str, _job_option("--backend", metavar="NAME", help=f"{', '.join(BACKENDS)}.")]
Rendezvous = Annotated[
    str | None,
    _job_option(
        "--rendezvous",
        metavar="URL",
        help="Where the ranks meet: tcp://host:port, file:///path or mpi://.",
    ),
]
Device = Annotated[
    str | None,
    _job_option(
        "--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Without it: a GPU if there is one."
    ),
]
Timeout = Annotated[
    float, _job_option("--timeout", metavar="SECONDS", help="How long to wait for another rank.")
]
Model = Annotated[
    str, typer.Option("--model", metavar="NAME", help="A Hugging Face hub name, or a folder.")
]
Revision = Annotated[
    str | None, typer.Option("--revision", help="A branch, tag or commit on the hub.")
]
DType = Annotated[
    torch.dtype | None,
    typer.Option("--dtype", parser=_parse_dtype, metavar="DTYPE", help=f"{', '.join(_DTYPES)}."),
]
TrainingDType = Annotated[
    torch.dtype | None,
    typer.Option(
        "--dtype",
        parser=_parse_dtype,
        metavar="DTYPE",
        help="fp32, or bf16 with fp32 master weights.",
        show_default="fp32",
    ),
]
Quantize = Annotated[
    str | None,
    typer.Option(
        "--quantize", parser=_parse_format, metavar="FORMAT", help="Weights in int8 or int4."
    ),
]
