"""Reads the variables of torchrun, mpirun and srun. Nothing else in tpcomm does."""

import importlib.util
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tpcomm.bootstrap import processes
from tpcomm.bootstrap.addresses import LOOPBACK

Variables = Mapping[str, str]

_OWN_RUN = "tpcomm-"
_NEEDS_MPI4PY = "or pip install 'tpcomm[mpi]'"
_SLURM_PORTS = range(15000, 29000)  # below torch's defaults and the kernel's ephemeral ports
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script and salloc's shell


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    job_id: str = ""
    rendezvous: str | None = None  # None where it gives no way to find rank 0
    one_host: bool = False
    store_prefix: str | None = None  # set if the launcher itself serves a store at `rendezvous`
    advice: str = ""  # why `rendezvous` is None, and what else would give one

    @property
    def is_mpi(self) -> bool:
        return self.name.startswith("mpirun")


def detect(env: Variables = os.environ) -> Launcher | None:
    """The innermost launcher: torchrun may run under mpirun, and either under srun."""
    return _torchrun(env) or _open_mpi(env) or _mpich(env) or _slurm(env)


def check_own_rank(env: Variables = os.environ) -> None:
    """Refuse a RANK that a script exported once, for all the ranks that it went on to start."""
    if env.get("RANK") != "0" or "TORCHELASTIC_RUN_ID" in env:
        return
    outer = _open_mpi(env) or _mpich(env) or _slurm(env)
    if outer and outer.rank != 0 and str(outer.size) == env.get("WORLD_SIZE"):
        raise ValueError(
            f"RANK is 0, but to {outer.name} this is rank {outer.rank} of {outer.size}. Every rank "
            "inherits a RANK that the batch script exports: unset RANK and WORLD_SIZE"
        )


def check_alone(env: Variables = os.environ) -> None:
    """Refuse to run as a job of one rank under a launcher that does not say how many it started."""
    for variable in ("PMI_ID", "PMIX_RANK"):  # MPICH's -pmi-port, and PMIx's launchers
        if variable not in env or _in_slurm_step(env):
            continue
        message = (
            f"a launcher set {variable}={env[variable]}, but did not say how many ranks it "
            "started: use the rendezvous mpi://, or set RANK and WORLD_SIZE for each rank"
        )
        if env[variable] != "0" or env.get("MPI_LOCALNRANKS", "1") != "1":
            raise ValueError(message)
        # It may be the only one. If it is not, the others' errors end the job.
        logging.getLogger("tpcomm").warning("tpcomm: running as one rank: %s", message)
        return


def torchrun_chose_one_thread(env: Variables = os.environ) -> bool:
    """Whether OMP_NUM_THREADS has the value that torchrun gives it when the user sets none."""
    return "TORCHELASTIC_RUN_ID" in env and env.get("OMP_NUM_THREADS") == "1"


def local_variables(rank: int, size: int, port: int, job_id: str) -> dict[str, str]:
    """What `-n` tells each rank. It is what torchrun would, so torch.distributed can start too."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": _OWN_RUN + job_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def has_mpi4py() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def master_address(env: Variables = os.environ, port: int | None = None) -> str | None:
    """The rendezvous that MASTER_ADDR and MASTER_PORT describe."""
    host = env.get("MASTER_ADDR")
    if not host or not (port or "MASTER_PORT" in env):
        return None
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"tcp://{host}:{_number(env, 'MASTER_PORT') if 'MASTER_PORT' in env else port}"


def _number(env: Variables, name: str) -> int:
    text = env.get(name)
    if text is None or not text.strip().isdecimal():
        state = "not set" if text is None else repr(text)
        raise ValueError(f"the launcher's variable {name} must be a whole number, but is {state}")
    return int(text)


def _torchrun(env: Variables) -> Launcher | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    run = env.get("TORCHELASTIC_RUN_ID")
    name = "tpcomm -n" if run and run.startswith(_OWN_RUN) else "torchrun"
    return Launcher(
        name if run else "torchrun-style variables",
        _number(env, "RANK"),
        _number(env, "WORLD_SIZE"),
        job_id=run or "",
        rendezvous=master_address(env),
        one_host=env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"],
        # Not the restart count, which differs between agents. The handshake tells attempts apart.
        store_prefix=str(run) if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None,
    )


def _open_mpi(env: Variables) -> Launcher | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size = _number(env, "OMPI_COMM_WORLD_RANK"), _number(env, "OMPI_COMM_WORLD_SIZE")
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    one_host = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
    if one_host and job and "PMIX_SERVER_TMPDIR" in env:  # spares starting MPI, which is slow
        url: str | None = Path(env["PMIX_SERVER_TMPDIR"], _file_name(job)).absolute().as_uri()
    else:
        url = _mpi_rendezvous(env, one_host, "OMPI_COMM_WORLD_RANK")
    return Launcher("mpirun (Open MPI)", rank, size, job, url, one_host, advice=_NEEDS_MPI4PY)


def _mpich(env: Variables) -> Launcher | None:
    # srun --mpi=pmi2 sets PMI_RANK too, but only MPICH's own launcher sets MPI_LOCALNRANKS.
    if "PMI_RANK" not in env or (_in_slurm_step(env) and "MPI_LOCALNRANKS" not in env):
        return None
    rank, size = _number(env, "PMI_RANK"), _number(env, "PMI_SIZE")
    one_host = env.get("MPI_LOCALNRANKS") == str(size)
    url = _mpi_rendezvous(env, one_host, "PMI_RANK")
    return Launcher("mpirun (MPICH)", rank, size, "", url, one_host, advice=_NEEDS_MPI4PY)


def _mpi_rendezvous(env: Variables, one_host: bool, rank_variable: str) -> str | None:
    """On one host the ranks meet without MPI, which is slow to start and may not load."""
    if not one_host:
        return "mpi://" if has_mpi4py() else master_address(env)
    if not has_mpi4py() and master_address(env):
        return master_address(env)
    launcher = processes.ancestor_that_set(rank_variable)  # a wrapper script may lie between
    return Path(tempfile.gettempdir(), _file_name(str(launcher))).as_uri()


def _file_name(job: str) -> str:
    return f"tpcomm-{os.geteuid()}-{zlib.crc32(job.encode())}"


def _in_slurm_step(env: Variables) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS as well, but is a single process."""
    step = env.get("SLURM_STEP_ID", "")
    return "SLURM_PROCID" in env and step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS


def _in_slurm_terminal(env: Variables) -> bool:
    """Whether this command was typed into `srun --pty bash`, whose other tasks run nothing.

    A step that is started from that shell inherits SLURM_PTY_PORT, but its task has operands.
    """
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    task = _number(env, "SLURM_TASK_PID") if "SLURM_TASK_PID" in env else 0
    return all(word.startswith(b"-") for word in processes.arguments(task))


def _slurm(env: Variables) -> Launcher | None:
    if not _in_slurm_step(env) or _in_slurm_terminal(env):
        return None
    job, step = _number(env, "SLURM_JOB_ID"), _number(env, "SLURM_STEP_ID")
    port = _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]
    one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
    first = {"MASTER_ADDR": first_host(env.get("SLURM_STEP_NODELIST", ""))}
    advice = ""
    if env.get("SLURM_DISTRIBUTION", "").startswith("arbitrary") and not one_host:
        first, advice = {}, "since with srun's arbitrary distribution rank 0 may be on any node"
    return Launcher(
        "srun",
        _number(env, "SLURM_PROCID"),
        _number(env, "SLURM_STEP_NUM_TASKS"),
        job_id=f"{job}.{step}",
        rendezvous=master_address({**first, **env}, port),
        one_host=one_host,
        advice=advice,
    )


def first_host(node_list: str) -> str:
    """Of a Slurm list such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
