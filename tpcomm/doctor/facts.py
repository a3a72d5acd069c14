"""What one rank knows without the others. Gathering it starts CUDA, so do that in a child."""

import os
import platform
import socket
from typing import Any

import torch

from tpcomm.bootstrap import addresses, host, launchers, topology
from tpcomm.build import build_info
from tpcomm.doctor.child import Tell

_SETTINGS = ("TPCOMM_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MASTER_")


def tell_facts(tell: Tell) -> None:
    """In steps, so that what is known survives a driver or a library that hangs."""
    versions = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }
    tell(
        stage="reading the build",
        host=socket.gethostname(),
        **placement(),
        cpu_quota=min(host.cpu_quotas().values(), default=None),
        interfaces=addresses.interfaces(),
        settings={name: os.environ[name] for name in os.environ if name.startswith(_SETTINGS)},
        versions=versions,
    )
    build = build_info()
    tell(stage="loading MPI", build=build)
    versions.update(nccl=_nccl_version(build["nccl_version"]), mpi=_mpi_version())
    tell(stage="listing the GPUs", versions=versions)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    tell(gpus=[torch.cuda.get_device_name(index) for index in range(count)])


def placement() -> dict[str, Any]:
    cpus = sorted(os.sched_getaffinity(0))
    nodes = sorted({core.node for core in topology.cores_of(cpus)})
    return {"cpus": len(cpus), "cpu_list": cpus, "numa_nodes": nodes}


def _nccl_version(code: int | None) -> str | None:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}" if code else None


def _mpi_version() -> str | None:
    if not launchers.has_mpi4py():
        return None
    import mpi4py

    mpi4py.rc.initialize = False  # a rank can start MPI once only, and that is for later
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
