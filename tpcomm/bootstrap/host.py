"""What the kernel says about this process: where it runs, and on how many cores."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Share = dict[str, Any]  # a rank's claim on the cores, as `cpu_claim` gives it


def _identity(*namespaces: str) -> str:
    parts = [Path("/proc/sys/kernel/random/boot_id").read_text()]
    links = [Path("/proc/self/ns", name) for name in namespaces]
    parts += [os.readlink(link) for link in links if link.is_symlink()]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def boot_id() -> str:
    """Equal for processes that draw on the same cores and GPUs, whatever their containers."""
    return _identity()


def network_id() -> str:
    """Equal for processes that reach each other over loopback."""
    return _identity("net")


def machine_id() -> str:
    """Equal for processes of one user in one container, which can open each other's /proc."""
    return f"{_identity('pid', 'user', 'mnt', 'net', 'ipc', 'uts')}-{os.geteuid()}"


def is_running(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def cpu_quotas(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> dict[str, float]:
    """The cores' worth of time allowed by each cgroup above this process that sets a limit."""
    quotas = {}
    for folder in _cpu_cgroups(mount, membership):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # version 2, then version 1
        words = " ".join((folder / n).read_text() for n in names if (folder / n).exists()).split()
        if len(words) == 2 and words[0].isdigit():
            # The inode is the same seen from any container; the path is not.
            quotas[str(folder.stat().st_ino)] = int(words[0]) / int(words[1])
    return quotas


def _cpu_cgroups(mount: Path, membership: Path) -> Iterator[Path]:
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (own, *own.parents))


def physical_cores() -> list[list[int]]:
    """The CPUs that this process may use, with the hardware threads of each core together."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def cpu_claim() -> Share:
    return {"cpus": sorted(os.sched_getaffinity(0)), "quotas": cpu_quotas()}


def cpu_shares(claims: Sequence[Share]) -> list[float]:
    """How many CPUs each of one kernel's ranks gets, if all divide what they have in common."""
    users = Counter(part for claim in claims for part in (*claim["cpus"], *claim["quotas"]))
    return [
        round(
            min(
                [math.fsum(1 / users[cpu] for cpu in claim["cpus"])]
                + [quota / users[cgroup] for cgroup, quota in claim["quotas"].items()]
            ),
            6,
        )
        for claim in claims
    ]
