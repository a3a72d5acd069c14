"""Jobs on two hosts, with two ranks on the first and one on the second."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer

import tpcomm
from tests.hosts.jobs import BY_NAME, run_on, under_mpirun
from tests.hosts.network import PORT
from tests.launch.command import wait_until
from tests.llama.tiny import write_checkpoint
from tests.transports.mpi_pool import ROOT
from tests.values import inputs, reduced

NAMES = ("alpha", "alpha", "beta")
DEADLINE = 1.5


@pytest.fixture(scope="module")
def llama(tmp_path_factory, ranks):
    """A function that writes a text on any communicator, and the text of one process."""
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"))

    def write(comm):
        from tpcomm.llama import Llama

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        prompt = tokenizer.encode("Two hosts").ids
        ids = Llama.from_pretrained(folder, comm=comm).generate([prompt], 16, ignore_eos=True)[0]
        return ids, tokenizer.decode(ids)

    (alone,) = ranks.run(1, write)
    assert len(set(alone[0][-16:])) > 3  # not one token over and over
    return write, alone


@pytest.mark.parametrize(
    ("rendezvous", "backend", "transport"),
    [
        (BY_NAME, "auto", "hierarchical"),
        (f"tcp://10.77.0.1:{PORT}", "gloo", "gloo"),
        ("file://{folder}/meeting", "auto", "hierarchical"),
    ],
)
def test_llama_gives_the_text_of_one_process(
    places, llama, tmp_path, rendezvous, backend, transport
):
    write, alone = llama

    def body(rank, start):
        with start(backend=backend, rendezvous=rendezvous.format(folder=tmp_path)) as comm:
            assert (comm.backend, comm.hosts) == (transport, NAMES)
            assert (comm.local_rank, comm.local_size) == [(0, 2), (1, 2), (0, 1)][rank]
            return write(comm)

    assert run_on(places, body) == [alone] * 3


def cut_then_reduce(comm, host, folder):
    """The error that this rank gets from a cut cable."""
    comm.barrier()
    (folder / f"ready-{comm.rank}").touch()
    if comm.rank == 2:
        wait_until(lambda: len(list(folder.glob("ready-*"))) == 3)
        host.cut()
        (folder / "cut").touch()
    wait_until((folder / "cut").exists)
    comm.group.timeout = DEADLINE
    with pytest.raises(tpcomm.CommError) as caught:
        comm.all_reduce_(torch.ones(4))
    return caught.value


def assert_blame_the_other_host(errors):
    for rank, error in enumerate(errors):
        assert type(error) is tpcomm.CommTimeoutError, error
        blame = str(error).partition(f"timed out after {DEADLINE} s:")[2]
        assert "link is down" in blame, error
        for other, name in enumerate(NAMES):
            assert (f"rank {other} ({name})" in blame) == (name != NAMES[rank]), error


def test_a_cut_link_ends_a_call_and_names_the_ranks_beyond_it(hosts, places, tmp_path):
    def body(rank, start):
        with start() as comm:
            return cut_then_reduce(comm, hosts[1], tmp_path)

    assert_blame_the_other_host(run_on(places, body))


def test_under_mpirun_llama_gives_that_text_and_a_cut_link_is_named(hosts, llama, tmp_path):
    write, alone = llama

    def body(comm):
        link = type(comm._transport._link).__name__
        return comm.backend, link, comm.hosts, write(comm)

    with under_mpirun(hosts, tmp_path) as pool:
        for backend, rendezvous, transport in [
            ("auto", None, "hierarchical"),
            ("mpi", "mpi://", "mpi"),
        ]:
            results = pool.run(3, body, backend=backend, rendezvous=rendezvous)
            assert results == [(transport, "MpiLink", NAMES, alone)] * 3
        errors = pool.run(3, cut_then_reduce, hosts[1], tmp_path, backend="auto", rendezvous=None)
        hosts[1].mend()  # so that mpirun can end the ranks beyond it
    assert_blame_the_other_host(errors)


def test_auto_sends_one_copy_each_way_where_flat_gloo_sends_two(hosts):
    alpha, beta = hosts
    tensors = inputs(4, (1 << 18,), torch.int32)

    def body(rank, start):
        copies = []
        for backend in ("auto", "gloo"):
            with start(backend=backend) as comm:
                before = alpha.bytes_over_cable()
                comm.barrier()
                assert torch.equal(comm.all_reduce(tensors[rank]), reduced(tensors))
                comm.barrier()
                copies.append(round((alpha.bytes_over_cable() - before) / tensors[0].nbytes))
                comm.barrier()
        return copies

    assert run_on([alpha, beta, beta, alpha], body) == [[2, 4]] * 4


def test_torch_distributed_and_its_new_groups(places):
    tensors = inputs(3, (1000,), torch.int64)

    def body(rank, start):
        place = {"rank": rank, "world_size": 3, "timeout": timedelta(seconds=60)}
        dist.init_process_group("tpcomm", BY_NAME, **place)
        for members in ([0, 1, 2], [1, 2], [0, 1]):
            group = dist.new_group(members) if len(members) < 3 else None
            if rank in members:
                dist.all_reduce(x := tensors[rank].clone(), group=group)
                assert torch.equal(x, reduced([tensors[member] for member in members]))
        dist.barrier()
        dist.destroy_process_group()

    run_on(places, body)


def sum_with_a_container(rank):
    options = {"rendezvous": BY_NAME, "rank": rank, "world_size": 3, "device": "cpu"}
    with tpcomm.init(**options) as comm:
        assert (comm.backend, comm.hosts) == ("hierarchical", ("alpha",) * 3)
        assert comm.local_size == (1 if rank == 2 else 2)
        assert comm.all_reduce(torch.tensor(10**rank)) == 111
    with pytest.raises(ValueError, match=r"one container .* rank 2 \(alpha\) are apart"):
        tpcomm.init("shm", **options)


def test_a_container_with_the_hosts_name_and_network_shares_no_memory(hosts):
    container = ["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child"]
    program = f"from {__name__} import sum_with_a_container as main; main(2)"
    command = [*hosts[0].prefix, *container, sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=ROOT) as inside:
        try:
            run_on(hosts[:1] * 2, lambda rank, start: sum_with_a_container(rank))
            assert inside.wait(60) == 0
        finally:
            inside.kill()
