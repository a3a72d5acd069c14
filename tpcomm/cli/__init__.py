"""The `tpcomm` command."""

import os
import sys
from typing import Annotated

import typer

import tpcomm
from tpcomm.cli import bench, doctor, failures, finetune, generate

app = typer.Typer(
    help="Split a PyTorch model over processes, GPUs and hosts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tpcomm {tpcomm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show the traceback behind a one-line error.")
    ] = False,
) -> None:
    if traceback:
        os.environ[failures.TRACEBACK_VARIABLE] = "1"


app.command("generate")(generate.command)
app.command("finetune")(finetune.command)
app.command("doctor")(doctor.command)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="tpcomm")
    except failures.EXPECTED as error:
        failures.let_lower_ranks_speak()
        failures.show(error)
        sys.exit(1)
