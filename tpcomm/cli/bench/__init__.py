"""`tpcomm bench`."""

import typer

from tpcomm.bench.collectives import COLLECTIVES
from tpcomm.cli.bench import collectives, host_time, linear, llama, output, peer_kernels, train
from tpcomm.cli.bench.shared import benchmark

app = typer.Typer(
    help="Time tpcomm beside torch.distributed, MPI and transformers.", no_args_is_help=True
)

for _name in COLLECTIVES:
    app.command(_name, help=f"Time {_name} over a range of sizes.")(
        benchmark(collectives.prepare, prefer_mpirun=True)
    )
app.command("linear")(benchmark(linear.prepare))
app.command("host-time")(benchmark(host_time.prepare))
app.command("train")(benchmark(train.prepare))
app.command("peer-kernels")(peer_kernels.command)
app.command("llama")(benchmark(llama.prepare))
app.command("show")(output.show_command)
