"""The report, for people. Everything from a host or a library goes in as plain text."""

import itertools
from collections.abc import Iterable
from typing import Any

from rich.table import Table
from rich.text import Text

from tpcomm.bootstrap.group import name_ranks
from tpcomm.doctor.advice import describe_link
from tpcomm.doctor.examination import Report
from tpcomm.doctor.trial import BANDWIDTH_BYTES, LATENCY_BYTES
from tpcomm.terminal import PlainConsole

_STYLES = {"right": "green", "wrong": "bold red", "failed": "red", "skipped": "dim"}
_SPANNING = (
    "its CPUs span NUMA nodes, so some of its weights will be in far memory. On CPUs, run at least "
    "one rank for each node, with -n or with TPCOMM_PIN=1"
)


def print_report(report: Report) -> None:
    # mpirun gives its ranks a terminal, even when its own output is a pipe.
    plain = (report["launcher"] or "").startswith("mpirun")
    console = PlainConsole(force_terminal=False if plain else None)
    if not console.is_terminal:
        console.width = 200  # a log file should have one fact a line
    console.print(_overview(report))
    for host, ranks in _by_host(report).items():
        console.print(f"\nHost {host}", style="bold")
        console.print(_host_table(ranks))
    if report["links"]:
        cut = [describe_link(link) for link in report["links"] if link["error"]]
        console.print("\nLinks", style="bold")
        console.print("\n".join(cut) or "every host can connect to every other", soft_wrap=True)
    if report["backends"]:
        console.print()
        console.print(_backend_table(report))
    for each in [*report["backends"], {"name": "The examination", **report}]:
        if each.get("failure"):
            console.print("\n" + explain(each["name"], each["failure"]), soft_wrap=True)
    if report["size"] == 1:
        console.print("\nOne rank sends nothing: add -n 2, or run this under your launcher.")
    verdict = "works" if report["ok"] else "does not work"
    console.print(f"\nThe {report['backend']} backend {verdict} here.", style="bold")


def explain(subject: str, failure: dict[str, Any]) -> str:
    ranks = name_ranks([f"rank {rank}" for rank in failure["ranks"]])
    return (
        f"{subject} failed at {failure['stage']}, on {ranks} ({name_ranks(failure['hosts'])}):\n"
        f"  {failure['message']}\n  Try: {failure['try']}"
    )


def _grid(rows: Iterable[tuple[str, object]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", min_width=10)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, str(value or "none"))
    return table


def _overview(report: Report) -> Table:
    facts = report["ranks"][0] if report["ranks"] else {}
    build, versions = facts.get("build", {}), facts.get("versions", {})
    names = {"python": "Python", "torch": "torch", "cuda": "CUDA", "nccl": "NCCL", "mpi": "MPI"}
    return _grid(
        [
            ("tpcomm", build.get("version")),
            ("CPU kernels", build.get("cpu_isa")),
            ("CUDA kernels", ", ".join(build.get("cuda_archs", []))),
            *((label, versions.get(key)) for key, label in names.items()),
            ("Launcher", report["launcher"]),
            ("Rendezvous", report["rendezvous"]),
            ("Ranks", report["size"]),
        ]
    )


def _by_host(report: Report) -> dict[str, list[dict[str, Any]]]:
    hosts: dict[str, list[dict[str, Any]]] = {}
    for facts in report["ranks"]:
        hosts.setdefault(facts.get("host", "unknown"), []).append(facts)
    return hosts


def _host_table(ranks: list[dict[str, Any]]) -> Table:
    def listed(key: str, joint: str) -> str:
        return ", ".join(f"{name}{joint}{value}" for name, value in ranks[0].get(key, {}).items())

    rows = [
        ("Address", ranks[0].get("address")),
        ("Interfaces", listed("interfaces", " ")),
        ("Settings", listed("settings", "=")),
    ]
    for facts in ranks:
        quota = f" (quota {facts['cpu_quota']:g})" if facts.get("cpu_quota") else ""
        gpus = ", ".join(facts.get("gpus", [])) or "none"
        problem = f"; failed while {facts['problem']}" if "problem" in facts else ""
        cpus, nodes = _ranges(facts.get("cpu_list", [])), _ranges(facts.get("numa_nodes", []))
        placement = f"CPUs: {cpus}{quota}; NUMA nodes: {nodes}"
        rows.append((f"Rank {facts['rank']}", f"{placement}; GPUs: {gpus}{problem}"))
    if spanning := [
        f"rank {each['rank']}" for each in ranks if len(each.get("numa_nodes", ())) > 1
    ]:
        rows.append(("Warning", f"{name_ranks(spanning)}: {_SPANNING}"))
    return _grid(rows)


def _ranges(numbers: list[int]) -> str:
    """Sorted numbers as Linux lists CPUs: "0-3,8"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans) or "unknown"


def _backend_table(report: Report) -> Table:
    table = Table("Backend", "Result", box=None, pad_edge=False)
    table.add_column(f"Latency ({LATENCY_BYTES >> 10} KiB)", justify="right")
    table.add_column(f"Bandwidth ({BANDWIDTH_BYTES >> 20} MiB)", justify="right")
    table.add_column()
    for each in report["backends"]:
        latency, bandwidth = each.get("latency_us"), each.get("bandwidth_gb_per_s")
        how = f"{each['transport']} on {each['device']}" if "transport" in each else ""
        table.add_row(
            each["name"],
            Text(each["status"], _STYLES[each["status"]]),
            f"{latency:,.1f} us" if latency else "",
            f"{bandwidth:,.3g} GB/s" if bandwidth else "",
            each.get("reason", how),
        )
    return table
