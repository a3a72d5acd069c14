"""What is read from launchers' variables and from the kernel."""

import os
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tpcomm
from tests.launch.checks import total, values
from tests.ranks import free_port, run_fresh
from tpcomm.bootstrap import devices, host
from tpcomm.bootstrap.launchers import detect, first_host

SRUN = {
    "SLURM_JOB_ID": "71",
    "SLURM_STEP_ID": "2",
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[08-09]",
}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"RANK": "6", "WORLD_SIZE": "7", "TORCHELASTIC_RUN_ID": "x"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"RANK": "1"}, None),
        (SRUN, ("srun", 5, 8)),
        ({**SRUN, "PMI_RANK": "5", "PMI_SIZE": "8"}, ("srun", 5, 8)),
        ({"SLURM_JOB_ID": "71", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, None),  # sbatch
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, None),  # salloc's shell
        ({**SRUN, **OPEN_MPI}, ("mpirun (Open MPI)", 1, 3)),
        ({**SRUN, **MPICH}, ("mpirun (MPICH)", 2, 4)),
        ({**SRUN, **OPEN_MPI, **TORCHRUN}, ("torchrun", 6, 7)),
    ],
)
def test_the_innermost_launcher_wins(env, expected):
    launcher = detect(env)
    assert (launcher and (launcher.name, launcher.rank, launcher.size)) == expected


def test_slurm_steps_meet_at_their_first_node_on_ports_of_their_own():
    places = {
        detect({**SRUN, "SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}).rendezvous
        for job in range(100)
        for step in range(100)
    }
    assert len(places) == 100 * 100
    assert all(place.startswith("tcp://gpu08:") for place in places)
    assert detect({**SRUN, "MASTER_ADDR": "::1", "MASTER_PORT": "9"}).rendezvous == "tcp://[::1]:9"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,009-011],m1", "n007"), ("r[1-2]n[3,5]-ib,x", "r1n3-ib")],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match="WORLD_SIZE must be a whole number, but is 'two'"):
        detect({"RANK": "0", "WORLD_SIZE": "two"})


@pytest.mark.parametrize("launcher", ["variables", "slurm", "mpich"])
def test_a_job_starts_from_variables_alone_with_no_mpi_installed(launcher, tmp_path):
    port, job = str(free_port()), str(os.getpid())
    slurm = {"SLURM_JOB_ID": job, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    rank_variable, env = {
        "variables": ("RANK", {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": port}),
        "slurm": ("SLURM_PROCID", {**SRUN, **slurm}),
        "mpich": ("PMI_RANK", {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "TMPDIR": str(tmp_path)}),
    }[launcher]

    def body(rank, _):
        sys.modules["mpi4py"] = None
        os.environ[rank_variable] = str(rank)
        with tpcomm.init(device="cpu", timeout=60) as comm:
            return comm.rank, comm.local_rank, total(comm)

    assert values(run_fresh(2, body, env=env)) == [(0, 0, 3), (1, 1, 3)]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, [2.5]),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, [0.5]),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, []),
        (
            "3:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [1.5],
        ),
        (
            "4:memory:/\n3:cpu:/a",
            {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"},
            [3],
        ),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host.cpu_quotas(tmp_path, tmp_path / "membership").values()) == expected


def test_shares_follow_affinity_and_quota():
    def claim(cpus, **quotas):
        return {"cpus": host.cpu_mask(cpus), "quotas": quotas}

    assert host.cpu_shares([claim(range(6))] * 3) == [2, 2, 2]
    assert host.cpu_shares([claim(range(4)), claim(range(4, 6))]) == [4, 2]
    assert host.cpu_shares([claim(range(64), pod=3)] * 2) == [1.5, 1.5]
    assert host.cpu_shares([claim(range(64), a=4), claim(range(64), b=2)]) == [4, 2]


@given(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=1, max_size=8))
def test_shares_add_up_to_the_cores_in_use(affinities):
    shares = host.cpu_shares([{"cpus": host.cpu_mask(cpus), "quotas": {}} for cpus in affinities])
    assert sum(shares) == pytest.approx(len(set().union(*affinities)), abs=1e-4)


@pytest.mark.parametrize(("choice", "threads"), [("none", 1), ("variable", 5), ("call", 6)])
def test_threads_fit_the_cores_unless_the_user_chose_them(choice, threads):
    def body(rank, start):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for name in devices.THREAD_VARIABLES:
            os.environ.pop(name, None)
        devices._threads_left_by_us = 5  # as if torch had started with five
        torch.set_num_threads(6 if choice == "call" else 5)
        if choice == "variable":
            os.environ["OMP_NUM_THREADS"] = "5"
        with start() as comm:
            return torch.get_num_threads(), comm.group.members[rank].crowded

    assert values(run_fresh(2, body)) == [(threads, True)] * 2
