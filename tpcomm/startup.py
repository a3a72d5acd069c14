"""`tpcomm.init`: find the other ranks, choose a device and a backend, and open a communicator."""

import contextlib
import os
import sys

import torch
from torch.distributed import Store

from tpcomm.bootstrap import crash, devices
from tpcomm.bootstrap.handshake import Claim, handshake
from tpcomm.bootstrap.job import Job, checked_place, find_job
from tpcomm.bootstrap.rendezvous import GivenStore
from tpcomm.communicator import Communicator
from tpcomm.registry import offer_default
from tpcomm.transports.backends import BACKENDS, open_transports

DEFAULT_TIMEOUT = 300.0
_MAX_TIMEOUT = 1e8  # seconds; three years, which every clock beneath can still count

DeviceLike = torch.device | str | int | None


def init(
    backend: str = "auto",
    *,
    device: DeviceLike = None,
    rendezvous: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    job_id: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: bool = False,
) -> Communicator:
    """Collective. Open a communicator, which becomes the default unless one is open.

    Args:
        backend: auto, shm, nccl, peer, gloo or mpi. One asked for by name starts or raises.
        device: By default this rank's GPU, if there is one and the backend takes it; else the CPU.
        rendezvous: `tcp://host:port`, `file:///path` or `mpi://`. By default, an initialised
            torch.distributed group; else what torchrun, mpirun or srun says; else one rank.
        rank: By default, the launcher's.
        world_size: By default, the launcher's.
        job_id: A rank with another id is turned away. By default TPCOMM_JOB_ID, or the launcher's.
        timeout: The seconds that any one wait may take, here and in later calls.
        check: Compare every call across the ranks, as shm always does. TPCOMM_CHECK=1 sets it too.
    """
    wanted = checked_options(backend, device, timeout)
    crash.install_hook()
    job = find_job(rendezvous, rank, world_size, job_id, timeout)
    comm = open_job(job, backend, wanted, timeout, check, fit_threads=True)
    offer_default(comm)
    return comm


def join(
    store: Store,
    rank: int,
    size: int,
    *,
    backend: str = "auto",
    device: DeviceLike = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: bool = False,
) -> Communicator:
    """Collective. A communicator of ranks that already share `store`. It is not the default."""
    wanted = checked_options(backend, device, timeout)
    job = Job(GivenStore(store), *checked_place(rank, size))
    return open_job(job, backend, wanted, timeout, check, fit_threads=False)


def check_settings(backend: str, device: DeviceLike, timeout: float) -> None:
    """Refuse what no host could run with. It leaves CUDA alone, so a fork may follow."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; choose from {', '.join(BACKENDS)}")
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise ValueError(
            f"timeout is {timeout}, but must be above 0 and at most {_MAX_TIMEOUT:g} s"
        )
    if device is not None:
        kind = _parse_device(device).type
        if kind not in BACKENDS[backend].devices:
            raise ValueError(f"the {backend} backend does not run on {kind}")


def _parse_device(device: torch.device | str | int) -> torch.device:
    with contextlib.suppress(RuntimeError):
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if parsed.type in ("cpu", "cuda"):
            return parsed
    raise ValueError(f"device is {device!r}; use cpu, cuda or cuda:N")


def checked_options(backend: str, device: DeviceLike, timeout: float) -> torch.device:
    """Refuse what this host cannot run. Gives the device, without an index if any GPU will do."""
    check_settings(backend, device, timeout)
    kinds = BACKENDS[backend].devices
    if device is None:
        takes_gpu = "cuda" in kinds and torch.cuda.is_available()
        device = "cuda" if takes_gpu or "cpu" not in kinds else "cpu"
    chosen = _parse_device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        needy = f"the {backend} backend" if BACKENDS[backend].gpu == backend else f"device {chosen}"
        raise ValueError(f"{needy} needs a GPU, but torch {torch.__version__} finds none")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, but torch sees {torch.cuda.device_count()} GPUs")
    return chosen


def open_job(
    job: Job, backend: str, device: torch.device, timeout: float, check: bool, *, fit_threads: bool
) -> Communicator:
    check = bool(check) or os.environ.get("TPCOMM_CHECK", "").lower() not in ("", "0", "false")
    terms = {
        "tpcomm version": sys.modules["tpcomm"].__version__,  # the package imports this module
        "torch version": ".".join(torch.__version__.split(".")[:2]),
        "backend": backend,
        "device type": device.type,
        "check setting": check,
        "use of MPI": job.in_mpi_order,
    }
    group = handshake(job.rendezvous, Claim(job.rank, job.size, job.job_id, terms), float(timeout))
    comm = None
    try:
        if fit_threads:  # MKL gives torch one thread under mpirun, however many cores are free
            devices.fit_threads(group, may_raise=job.in_mpi_order)
        if device.type == "cuda":
            device = devices.local_gpu(group) if device.index is None else device
            torch.cuda.set_device(device)
        between = "mpi" if job.in_mpi_order else "gloo"
        transports = open_transports(group, BACKENDS[backend], device, check=check, between=between)
        comm = Communicator(device, *transports)
        group.exchange("start-up", None)  # from here on, no rank needs rank 0's store
    except BaseException as error:
        group.report_failure(error)
        (comm or group).close()
        raise
    return comm
