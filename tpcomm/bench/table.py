"""A report as a table for the terminal."""

import statistics
from collections import defaultdict

from rich import box
from rich.table import Table

from tpcomm.bench.report import Report
from tpcomm.terminal import PlainConsole

_UNITS = {"_gb_per_s": " GB/s", "_per_s": "/s", "_mib": " MiB", "_percent": " %"}
_BUSY_PERCENT = 10


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_number(seconds * scale)} {unit}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def heading(metric: str) -> str:
    for suffix, unit in _UNITS.items():
        if metric.endswith(suffix):
            return metric.removesuffix(suffix).replace("_", " ") + unit
    return metric.replace("_", " ")


def title(report: Report) -> str:
    machine = report.machine
    hardware = machine["gpu"] or f"{machine['cpus_on_host']} CPUs of {machine['cpu']}"
    hosts = f" on each of {machine['hosts']} hosts" if machine["hosts"] > 1 else ""
    settings = [f"{name.replace('_', ' ')} {value}" for name, value in report.settings.items()]
    ranks = f"{machine['ranks']} rank{'s' * (machine['ranks'] > 1)}"
    return ", ".join(
        [f"{report.benchmark}: {ranks}", machine["backend"], hardware + hosts, *settings]
    )


def show(report: Report) -> None:
    # Styles are off: mpirun gives its ranks a terminal, even when its own output is a pipe.
    console = PlainConsole(color_system=None)
    metrics = [name for name in report.metric_names() if name != "bytes"]  # the case names those
    table = Table("case", "contender", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("median", "p99", "spread", *map(heading, metrics), "time ratio"):
        table.add_column(name.replace(" ", "\n", 1), justify="right", no_wrap=True)
    ratios = defaultdict(list)
    for case, rows in report.cases().items():
        for row in rows:
            timing, ratio = row.timing, row.timing.median_s / rows[0].timing.median_s
            if row is not rows[0]:
                ratios[row.contender, rows[0].contender].append(ratio)
            table.add_row(
                case if row is rows[0] else "",
                row.contender,
                duration(timing.median_s),
                duration(timing.p99_s),
                f"{timing.spread:.0%}",
                *(_number(row.metrics[name]) if name in row.metrics else "" for name in metrics),
                _number(ratio),
                end_section=row is rows[-1] and len(rows) > 1,
            )
    console.print(title(report), soft_wrap=True)
    console.width = max(
        console.width, console.measure(table, options=console.options.update_width(400)).maximum
    )
    console.print(table)
    notes = [
        f"{other} takes {_number(statistics.geometric_mean(each))} times as long as {first} "
        f"(geometric mean; {_number(min(each))} to {_number(max(each))})"
        for (other, first), each in ratios.items()
        if len(each) > 1
    ]
    notes += [f"machine limit, {heading(name)}: {_number(v)}" for name, v in report.limits.items()]
    notes += [f"{name} did not run: {reason}" for name, reason in report.skipped.items()]
    if (others := report.machine.get("others_cpu_percent", 0)) >= _BUSY_PERCENT:
        notes.append(
            f"warning: other programs took {others:.0f}% of the CPUs; do not trust these times"
        )
    console.print("\n".join(notes), soft_wrap=True)
