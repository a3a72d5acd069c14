"""Jobs that must start, and jobs that must be told why they cannot."""

import json
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import tpcomm
from tests.launch.checks import assert_raised, start_and_total, total, values
from tests.launch.command import wait_until
from tests.ranks import Worker, free_port, run_fresh
from tpcomm import CommError, CommTimeoutError, MismatchError, PeerLostError
from tpcomm.bootstrap.channel import Channel
from tpcomm.startup import join

HOST = socket.gethostname()


@pytest.fixture(params=["tcp", "file"])
def place(request, tmp_path):
    """A rendezvous of each kind."""
    if request.param == "tcp":
        return f"tcp://127.0.0.1:{free_port()}"
    return (tmp_path / "a meeting").as_uri()


def is_open(place):
    if place.startswith("file"):
        return any(Path(place.removeprefix("file://")).parent.glob("a meeting"))
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(place.rpartition(":")[2]))) == 0


def resources():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


def test_one_rank_needs_no_arguments():
    def body(*_):
        with tpcomm.init(device="cpu") as comm:
            return comm.rank, comm.size, comm.backend, total(comm)

    assert values(run_fresh(1, body)) == [(0, 1, "shm", 1)]


def test_one_address_serves_again_and_again_and_nothing_leaks(place, tmp_path):
    def body(rank, start):
        pauses, counts = random.Random(rank), []
        for _ in range(8):
            with start() as comm:
                assert total(comm) == 6
                time.sleep(pauses.choice([0, 0, 0, 0.15]))
            counts.append(resources())
        return counts

    for counts in values(run_fresh(3, body, rendezvous=place)):
        assert counts[-1] == counts[0]
    assert not list(tmp_path.iterdir())


def test_two_communicators_share_one_address(place):
    def body(rank, start):
        with start() as first, start() as second:
            first.close()
            return total(second), total(second.split(0))

    assert values(run_fresh(2, body, rendezvous=place)) == [(3, 3)] * 2


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_rank_0_may_exit_as_soon_as_it_has_started(backend):
    def body(rank, start):
        comm = start()
        return os._exit(0) if rank == 0 else comm.size

    assert values(run_fresh(4, body, backend=backend)[1:]) == [4] * 3


def test_a_subgroup_outlives_rank_0():
    def body(rank, start):
        comm = start()
        rest = comm.split(None if rank == 0 else 1)
        if rank == 0:
            os._exit(0)
        time.sleep(0.2)
        return total(rest.split(0))

    assert values(run_fresh(3, body)[1:]) == [3, 3]


def test_a_subgroup_that_fails_to_form_stops_its_store():
    def body(rank, start):
        comm = start()
        before = resources()[0]
        if rank == 2:
            Channel.connect = lambda *_: os._exit(0)
        if rank == 0:
            return comm.split(None)
        with pytest.raises(PeerLostError, match=r"rank 1 .* died"):
            comm.split(1)
        wait_until(lambda: resources()[0] <= before)

    values(run_fresh(3, body)[1:])


def test_a_file_left_by_a_killed_run_with_rank_1_first(tmp_path):
    path = tmp_path / "meeting"

    def killed(rank, start):
        threading.Thread(target=start, kwargs={"world_size": 2}).start()
        wait_until(path.exists)
        os.kill(os.getpid(), signal.SIGKILL)

    run_fresh(1, killed, rendezvous=path.as_uri())
    assert path.exists()

    def body(rank, start):
        time.sleep(0.5 if rank == 0 else 0)
        return start_and_total(start)

    assert values(run_fresh(2, body, rendezvous=path.as_uri())) == [3, 3]


def test_a_stale_file_whose_port_another_job_has_taken(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"

    def body(rank, start):
        if rank == 0:
            return start_and_total(start, rendezvous=theirs.as_uri())
        if rank == 1:
            wait_until(theirs.exists)
            card = {**json.loads(theirs.read_text()), "token": "of a killed run"}
            ours.write_text(json.dumps(card) + "\n")
            with pytest.raises(CommTimeoutError, match="another job is there"):
                start(rendezvous=ours.as_uri(), timeout=0.3)
            return start_and_total(start, rendezvous=theirs.as_uri())

    assert values(run_fresh(2, body)) == [3, 3]


def test_a_file_that_holds_something_else_is_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("precious")
    for outcome in run_fresh(2, lambda _, start: start(), rendezvous=path.as_uri()):
        assert_raised(outcome, ValueError, "notes.txt holds something else")
    assert path.read_text() == "precious"


def test_two_jobs_at_once_run_apart(tmp_path):
    def body(process, start):
        job, rank = divmod(process, 2)
        with start(rank=rank, world_size=2, rendezvous=(tmp_path / str(job)).as_uri()) as comm:
            (tmp_path / f"open{process}").touch()
            wait_until(lambda: len(list(tmp_path.glob("open*"))) == 4)
            return comm.all_reduce_(torch.tensor(10**process)).item()

    assert values(run_fresh(4, body)) == [11, 11, 1100, 1100]


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        url = f"tcp://127.0.0.1:{port}"
        first, second = run_fresh(2, lambda _, start: start(), rendezvous=url, timeout=0.2)
    assert_raised(first, CommError, f"port {port} on {HOST} is taken")
    assert_raised(second, CommTimeoutError, f"port {port}", "another program")


def test_a_rank_that_never_arrives_is_named(place):
    def body(rank, start):
        start(world_size=3, timeout=2 if rank == 0 else 60)

    for outcome in run_fresh(2, body, rendezvous=place):
        assert_raised(outcome, CommTimeoutError, "rank 2 of 3 did not arrive")


def test_a_missing_rank_0_is_named(place):
    (outcome,) = run_fresh(1, lambda _, s: s(rank=1, world_size=2), rendezvous=place, timeout=0.2)
    assert_raised(outcome, CommTimeoutError, f"rank 1 ({HOST}) did not find rank 0")


def test_two_processes_that_claim_one_rank():
    for outcome in run_fresh(3, lambda process, start: start(rank=min(process, 1))):
        assert_raised(outcome, MismatchError, "rank 1 is claimed by both process", HOST)


def test_a_late_claim_to_a_rank_is_refused_and_the_job_goes_on(tmp_path):
    def body(process, start):
        if process == 2:
            wait_until((tmp_path / "started").exists)
            try:
                return start(rank=1)
            finally:
                (tmp_path / "refused").touch()
        with start() as comm:
            (tmp_path / "started").touch()
            wait_until((tmp_path / "refused").exists)
            return total(comm)

    *job, late = run_fresh(3, body, world_size=2)
    assert values(job) == [3, 3]
    assert_raised(late, MismatchError, "rank 1 is claimed by both")


def test_a_second_rank_0_is_refused_and_the_job_goes_on(place):
    def body(process, start):
        if process == 1:
            wait_until(lambda: is_open(place))
            with pytest.raises(CommError, match="second process that claims rank 0"):
                start(rank=0)
        return start_and_total(start)

    assert values(run_fresh(2, body, rendezvous=place)) == [3, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"world_size": 3}, f"world size: rank 0 ({HOST}) has 2, rank 1 ({HOST}) has 3"),
        ({"backend": "gloo"}, f"backend: rank 0 ({HOST}) has shm, rank 1 ({HOST}) has gloo"),
        ({"check": True}, "check setting"),
        ({}, f"tpcomm version: rank 0 ({HOST}) has {tpcomm.__version__}, rank 1 ({HOST}) has 9.9"),
    ],
)
def test_ranks_that_disagree(change, message):
    def body(rank, start):
        if rank == 1 and not change:
            sys.modules["tpcomm"].__version__ = "9.9"
        start(**(change if rank == 1 else {}))

    for outcome in run_fresh(2, body):
        assert_raised(outcome, MismatchError, message)


def test_a_rank_of_another_job_is_turned_away_and_the_job_goes_on(place):
    def body(rank, start):
        if rank == 1:
            with pytest.raises(MismatchError, match=r"job 'theirs' was turned away.*job 'ours'"):
                start(job_id="theirs")
        return start_and_total(start)

    assert values(run_fresh(2, body, rendezvous=place, env={"TPCOMM_JOB_ID": "ours"})) == [3, 3]


def test_stray_connections_neither_join_nor_stop_the_job():
    port = free_port()
    url = f"tcp://127.0.0.1:{port}"

    def body(rank, start):
        strays = []
        if rank == 1:
            wait_until(lambda: is_open(url))
            for text in b"", b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(4096):
                strays.append(socket.create_connection(("127.0.0.1", port)))
                strays[-1].sendall(text)
        return start_and_total(start)

    assert values(run_fresh(2, body, rendezvous=url)) == [3, 3]


def listening_addresses():
    links = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    rows = [
        line.split()
        for table in Path("/proc/self/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    own = [row for row in rows if any(link.endswith(f"[{row[9]}]") for link in links)]
    return {row[1].partition(":")[0] for row in own if row[3] == "0A"}


def test_a_one_host_job_listens_on_loopback_only_and_not_after_close(place):
    def body(rank, start):
        with start(backend="gloo"):
            during = listening_addresses()
        return during, listening_addresses()

    loopback = f"{int.from_bytes(socket.inet_aton('127.0.0.1'), sys.byteorder):08X}"
    assert values(run_fresh(2, body, rendezvous=place)) == [({loopback}, set())] * 2


def test_ctrl_c_ends_the_wait_and_frees_the_port():
    def body(rank, start):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            start(world_size=2)
        wait_until(lambda: not listening_addresses(), 10)

    values(run_fresh(1, body))


def test_a_stalled_rank_0_is_named():
    port = free_port()
    stalled = Worker()
    try:
        url = f"tcp://127.0.0.1:{port}"
        stalled.pipe.send_bytes(
            cloudpickle.dumps(lambda: tpcomm.init(rendezvous=url, rank=0, world_size=2))
        )
        wait_until(lambda: is_open(url))
        os.kill(stalled.process.pid, signal.SIGSTOP)
        (outcome,) = run_fresh(1, lambda _, s: s(rank=1, world_size=2), rendezvous=url, timeout=0.2)
    finally:
        stalled.stop()
    assert_raised(outcome, CommTimeoutError, "rank 0 is stalled")


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_transport_that_fails_on_one_rank_is_reported_on_all(faulty):
    def body(rank, start):
        if rank == faulty:
            sys.modules["tpcomm.transports.network.gloo"] = None
        start(backend="gloo")

    outcomes = run_fresh(3, body)
    assert_raised(outcomes.pop(faulty), ImportError)
    for outcome in outcomes:
        assert_raised(
            outcome, PeerLostError, f"rank {faulty} ({HOST}) gave up", "transports.network.gloo"
        )


def test_an_initialised_process_group_is_adopted(tmp_path):
    def body(rank, _):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        url = (tmp_path / "store").as_uri()
        dist.init_process_group("gloo", init_method=url, rank=1 - rank, world_size=2)
        with tpcomm.init(device="cpu") as first, tpcomm.init(device="cpu") as second:
            return first.rank, total(first), total(second)

    assert values(run_fresh(2, body)) == [(1, 3, 3), (0, 3, 3)]


def test_join_uses_a_given_store_and_sets_no_default(tmp_path):
    def body(rank, _):
        with join(dist.FileStore(str(tmp_path / "store")), rank, 2, device="cpu") as comm:
            with pytest.raises(CommError, match="no communicator is open"):
                tpcomm.all_reduce(torch.ones(1))
            return total(comm)

    assert values(run_fresh(2, body)) == [3, 3]


def test_processes_change_ranks_on_a_store_that_shows_their_last_session(tmp_path):
    def body(process, _):
        store = dist.FileStore(str(tmp_path / "store"))
        join(store, process, 2, device="cpu").close()
        time.sleep(0.3 * process)  # the new rank 1 comes first, and finds the old session
        with join(store, 1 - process, 2, device="cpu", timeout=10) as comm:
            return comm.rank, total(comm)

    assert values(run_fresh(2, body)) == [(1, 3), (0, 3)]


def test_the_check_variable_turns_on_checks():
    def body(rank, start):
        start().all_reduce_(torch.zeros(4, dtype=[torch.float32, torch.int32][rank]))

    for outcome in run_fresh(2, body, backend="gloo", env={"TPCOMM_CHECK": "1"}):
        assert_raised(outcome, MismatchError, "float32", "int32")


def test_everything_but_mpi_works_without_mpi4py(place):
    def body(rank, start):
        sys.modules["mpi4py"] = None
        with pytest.raises(ImportError, match=r"pip install 'tpcomm\[mpi\]'"):
            start(rendezvous="mpi://")
        return start_and_total(start, backend="auto")

    assert values(run_fresh(2, body, rendezvous=place)) == [3, 3]


@pytest.mark.parametrize("backend", ["nccl", "peer"])
def test_a_gpu_backend_without_a_gpu_is_refused_by_name(backend):
    body = lambda _, start: start(backend=backend, device=None)  # noqa: E731
    for outcome in run_fresh(2, body, env={"CUDA_VISIBLE_DEVICES": ""}):
        assert_raised(outcome, (ValueError, CommError), backend, "GPU")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ucx"}, "backend is 'ucx'; choose from auto, shm"),
        ({"backend": "shm", "device": "cuda"}, "shm backend does not run on cuda"),
        ({"device": "meta"}, "device is 'meta'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": float("inf")}, "timeout is inf"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"rank": 1}, "rank is 1"),
        ({"world_size": 2}, "give both the rank and the world size"),
        ({"rank": 0, "world_size": 10**6}, "must be from 1 to 65536"),
        ({"rank": 0, "world_size": 2}, "nothing says where the 2 ranks meet"),
        ({"rendezvous": "tcp://127.0.0.1:1234"}, "give both the rank and the world size"),
        ({"rendezvous": "tcp://127.0.0.1", "world_size": 1}, "tcp://host:port"),
        ({"rendezvous": "tcp://127.0.0.1:99999", "world_size": 1}, "from 1 to 65535"),
        ({"rendezvous": "file://relative", "world_size": 1}, "file:///path"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tpcomm.init(**{"device": "cpu", **options})
