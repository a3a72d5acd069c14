"""How much of the ranks' CPU time other programs took while a benchmark ran."""

import os
import time
from collections import Counter
from pathlib import Path

from tpcomm.bench import machine
from tpcomm.bootstrap import host
from tpcomm.communicator import Communicator

_IDLE_COLUMNS = (3, 4)  # of /proc/stat: idle, and waiting for a disk
_COLUMNS = 8  # up to the time that a hypervisor stole
_SHORTEST_SECONDS = 1.0  # /proc/stat counts in ticks of 10 ms


class Load:
    """Starts counting when it is made, which is collective."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._cpus = comm, machine.host_cpus(comm)
        self._started = self._clocks()

    def others_percent(self) -> float:
        """Collective. The share of the ranks' CPUs that others took, on the busiest host."""
        spent = [now - then for now, then in zip(self._clocks(), self._started, strict=True)]
        reports = self._comm.all_gather_json([host.boot_id(), len(self._cpus), *spent])
        ours: Counter[str] = Counter()
        for boot_id, *_, own in reports:
            ours[boot_id] += own
        shares = [
            (busy - ours[boot_id]) / (cpus * max(wall, _SHORTEST_SECONDS))
            for boot_id, cpus, wall, busy, _ in reports
        ]
        return round(100 * max(0, *shares), 1)

    def _clocks(self) -> tuple[float, float, float]:
        """Seconds: of the wall, of work on the ranks' CPUs, and of this rank's work."""
        names, ticks = {f"cpu{cpu}" for cpu in self._cpus}, 0
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in names:
                ticks += sum(int(counts[at]) for at in range(_COLUMNS) if at not in _IDLE_COLUMNS)
        return time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), time.process_time()
