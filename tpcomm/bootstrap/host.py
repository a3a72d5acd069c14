"""What the kernel says about this process: where it runs, and on how many cores."""

import errno
import hashlib
import math
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tpcomm.bootstrap import processes

_SPARE_DESCRIPTORS = 16

CpuClaim = dict[str, Any]  # the CPUs that a rank may use, and the quotas that limit it


def _identity(*namespaces: str) -> str:
    parts = [Path("/proc/sys/kernel/random/boot_id").read_text()]
    links = [Path("/proc/self/ns", name) for name in namespaces]
    parts += [os.readlink(link) for link in links if link.is_symlink()]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def require_descriptors() -> None:
    """Start-up's libraries report a lack of file descriptors as a peer that cannot be reached."""
    try:
        with ExitStack() as opened:
            for _ in range(_SPARE_DESCRIPTORS):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        raise OSError(
            error.errno,
            f"tpcomm needs {_SPARE_DESCRIPTORS} free file descriptors to start: close files or "
            "communicators that are no longer used, or raise `ulimit -n`",
        ) from None


def boot_id() -> str:
    """Equal for processes that draw on the same cores and GPUs, whatever their containers."""
    return _identity()


def network_id() -> str:
    """Equal for processes that reach each other over loopback."""
    return _identity("net")


def machine_id() -> str:
    """Equal for processes of one user in one container, which can open each other's /proc.

    Their mounts may differ: shared memory has no name in any file system.
    """
    alone = "" if processes.sees_own_namespace() else secrets.token_hex(4)
    return f"{_identity('pid', 'user', 'net', 'uts')}{alone}-{os.geteuid()}"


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
            # The kernel may list "cpuacct,cpu" for what is mounted as "cpu,cpuacct".
            for name in {controllers, ",".join(sorted(controllers.split(",")))}:
                yield from (mount / name / folder for folder in (own, *own.parents))


def cpu_claim() -> CpuClaim:
    """The CPUs go as a hexadecimal mask, since all ranks' claims must fit in one store value."""
    return {"cpus": cpu_mask(os.sched_getaffinity(0)), "quotas": cpu_quotas()}


def cpu_mask(cpus: Iterable[int]) -> str:
    return f"{sum(1 << cpu for cpu in cpus):x}"


def _cpus_in(mask: str) -> list[int]:
    return [cpu for cpu, bit in enumerate(reversed(f"{int(mask, 16):b}")) if bit == "1"]


def cpu_shares(claims: Sequence[CpuClaim]) -> list[float]:
    """How many CPUs each of one kernel's ranks gets, if all divide what they have in common."""
    claims = [{**claim, "cpus": _cpus_in(claim["cpus"])} for claim in claims]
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
