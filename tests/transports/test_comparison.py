"""With default settings, ranks that make different calls get `MismatchError` on every transport."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tpcomm
from tests.transports import backends
from tpcomm import CommError, MismatchError

SETUPS = [(name, False) for name in backends.BACKENDS] + [("nccl", True)]
SETUPS += [pytest.param(*each.values, False, marks=each.marks) for each in backends.GPU_BACKENDS]


def differences(comm):
    """Each case: what the ranks' lines of the error show, and the call. Only the last is odd."""
    odd = comm.rank == comm.size - 1

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=comm.device)

    def exchange(*shape):
        return tpcomm.all_to_all(ones(*shape), 1, 2, comm=comm)

    dtype, size = torch.int32 if odd else torch.float32, comm.size
    return [
        (["float32[4]", "int32[4]"], lambda: comm.all_reduce_(ones(4, dtype=dtype))),
        (["[2, 3]", "[3, 2]"], lambda: comm.broadcast_(ones(3, 2) if odd else ones(2, 3))),
        (["[4]", "[0]"], lambda: comm.all_reduce(ones(0 if odd else 4))),
        (["root=0", "root=2"], lambda: comm.broadcast_(ones(4), 2 * odd)),
        (["dim=0", "dim=1"], lambda: comm.reduce_scatter(ones(size, size), int(odd))),
        (
            ["float32[4], max", "int32[4], max"],
            lambda: comm.all_reduce(ones(4, dtype=dtype), "max"),
        ),
        (["[2, 6, -1, 3]", "[4, 3, -1, 3]"], lambda: exchange(*[(2, 6), (4, 3)][odd], 4, 3)),
        (["expects"], lambda: comm.all_to_all(ones(size), recv_sizes=[1 + odd, 1, 1])),
    ]


def pretend_hosts(world):
    """The communicators split from `world` have their last rank on another machine."""
    *members, last = world.group.members
    world.group.members = (*members, dataclasses.replace(last, machine="another"))


@pytest.mark.parametrize(("backend", "apart"), SETUPS)
def test_calls_that_differ_are_shown_by_the_next_synchronize(ranks, backend, apart):
    def body(world):
        if apart:
            pretend_hosts(world)
        for index in range(len(differences(world))):
            with world.split(0) as comm, pytest.raises(MismatchError) as raised:
                shown, call = differences(comm)[index]
                call()
                comm.synchronize()
                if backend in ("gloo", "mpi", "hierarchical"):  # its own peers may all agree
                    comm.barrier()
            assert all(text in str(raised.value) for text in [*shown, "rank 2 ("]), raised.value

    backends.run(ranks, backend, 3, body, hosts="aba" if backend == "hierarchical" else None)


def test_a_hierarchy_that_has_failed_still_says_which_ranks_have_left(ranks):
    def body(comm):
        with pytest.raises(MismatchError):
            comm.all_reduce_(torch.ones(1 + comm.rank))
        return comm._transport.ranks_gone()

    assert backends.run(ranks, "hierarchical", 2, body) == [{1}, {0}]


@pytest.mark.parametrize("backend", ["shm", "gloo", "nccl"])
def test_threads_that_race_with_asynchronous_calls_are_refused(ranks, backend):
    def body(world):
        errors = []

        def call(value):
            with pytest.raises(CommError, match="two threads of rank 0") as raised:
                comm.all_reduce_(torch.tensor([value]), async_op=True).wait()
            errors.append(raised.value)

        with world.split(0) as comm:
            if comm.rank == 0:
                (other := threading.Thread(target=call, args=[1.0])).start()
                call(100.0)
                other.join()
                assert len(errors) == 2
            world.barrier()

    backends.run(ranks, backend, 2, body)


def test_threads_that_take_turns_with_calls_in_flight_are_refused(ranks):
    def body(world):
        def issue():
            comm.all_reduce_(torch.ones(1), async_op=True)

        with world.split(0) as comm, ThreadPoolExecutor(1) as other:
            if comm.rank == 0:
                with pytest.raises(CommError, match="two threads of rank 0"):
                    for _ in range(2):
                        issue()
                        other.submit(issue).result()
            world.barrier()

    ranks.run(2, body)


def test_a_communicator_may_be_handed_from_thread_to_thread(ranks):
    def body(comm):
        def issue(value):
            return comm.all_reduce_(torch.tensor([value]), async_op=True)

        results = []
        with ThreadPoolExecutor(1) as other:
            for value in range(3):
                time.sleep(0.05 * comm.rank)  # so that rank 0's calls stay in flight
                works = [issue(value), other.submit(issue, 10).result(), issue(20)]
                results += [other.submit(works[0].wait).result(), works[1].wait(), works[2].wait()]
        return torch.cat(results).tolist()

    assert ranks.run(2, body) == [[0, 20, 40, 2, 20, 40, 4, 20, 40]] * 2


@pytest.mark.parametrize("backend", ["shm", "gloo", "nccl"])
def test_a_tensor_that_reaches_past_its_shrunk_storage_is_refused(ranks, backend):
    def body(comm):
        for view in (lambda x: x, lambda x: x[40:], lambda x: x[::2], lambda x: x.view(8, 8).T):
            whole = torch.ones(64)
            x = view(whole)
            whole.untyped_storage().resize_(60 * 4)
            for call in (comm.all_reduce_, comm.all_reduce, comm.all_gather, comm.broadcast_):
                with pytest.raises(ValueError, match="freed or shrunk"):
                    call(x)
        return comm.all_reduce(whole.as_strided((60,), (1,))).tolist()

    assert backends.run(ranks, backend, 2, body) == [[2] * 60] * 2
