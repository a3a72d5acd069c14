"""Sends and receives on the CPU, within a host and between hosts."""

import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tpcomm

everywhere = pytest.mark.parametrize("hosts", ["aaa", "aba"])


def message(src, tag, number):
    generator = torch.Generator().manual_seed(src * 10_000 + tag * 100 + number)
    return torch.randn(3, [1, 5, 200_000][tag % 3], generator=generator)


@everywhere
def test_receives_in_any_order_get_the_message_of_their_sender_and_tag(on_backend, hosts):
    tags, repeats = [0, 1, 2, 7, 2**31 - 1], 2

    def body(rank):
        order, peers = random.Random(rank), [peer for peer in range(3) if peer != rank]
        wanted = [(peer, tag) for peer in peers for tag in order.sample(tags, len(tags))]
        works = [
            dist.isend(message(rank, tag, number), peer, tag=tag)
            for number in range(repeats)
            for peer, tag in wanted
        ]
        order.shuffle(wanted)
        received = []
        for src, tag in wanted:
            for number in range(repeats):
                expected = message(src, tag, number)
                out = torch.empty(expected.shape[::-1]).t() if number else expected * 0
                works.append(dist.irecv(out, src, tag=tag))
                received.append((out, expected))
                if order.random() < 0.5:
                    works.pop().wait()
        for work in works:
            work.wait()
        assert all(torch.equal(*pair) for pair in received)
        dist.barrier()

    on_backend(3, body, hosts=hosts)


@everywhere
def test_a_receive_from_any_source_says_who_sent(on_backend, hosts):
    def body(rank):
        heard = []
        for _ in range(4 if rank == 0 else 2):
            if rank == 0:
                heard.append((dist.recv(out := torch.zeros(1), tag=3), out.item()))
            else:
                dist.send(torch.tensor([10.0 * rank]), 0, tag=3)
        dist.barrier()
        return sorted(heard)

    assert on_backend(3, body, hosts=hosts)[0] == [(1, 10), (1, 10), (2, 20), (2, 20)]


@everywhere
def test_the_deadline_of_a_receive_starts_when_it_is_waited_for(on_backend, hosts):
    def body(rank):
        dist.barrier()
        group, x = dist.new_group(timeout=timedelta(seconds=3)), torch.tensor([rank + 1.0])
        work = dist.irecv(x, 1, group) if rank == 0 else None
        for _ in range(8):
            time.sleep(0.5)
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 1:
            dist.send(x, 0, group)
        if rank == 0:
            assert work.wait() and x.item() == 2
            with pytest.raises(tpcomm.CommTimeoutError, match=r"any source|rank 1"):
                dist.recv(x, None if hosts == "aaa" else 1, group)
        dist.barrier()

    on_backend(3, body, hosts=hosts)


def test_a_message_of_another_size_is_an_error_and_the_next_one_arrives(on_backend):
    def body(rank):
        if rank == 0:
            dist.send(torch.ones(3), 1)
            dist.send(torch.full((2,), 5.0), 1)
        else:
            with pytest.raises(tpcomm.MismatchError, match=r"float32\[3\].*expects float32\[2\]"):
                dist.recv(out := torch.zeros(2), 0)
            dist.recv(out, 0)
            assert out.tolist() == [5, 5]
        dist.barrier()

    on_backend(2, body)


@pytest.mark.parametrize("src", [1, None])
def test_a_receives_callback_may_receive(on_backend, src):
    def body(rank):
        first, second = torch.zeros(3), torch.zeros(3)
        if rank == 0:
            future = dist.irecv(first, 1).get_future().then(lambda _: dist.recv(second, src))
        dist.barrier()
        if rank == 0:
            future.wait()
        else:
            dist.send(first.fill_(1), 0)
            dist.send(second.fill_(2), 0)
        return first.tolist() + second.tolist()

    assert on_backend(2, body) == [[1, 1, 1, 2, 2, 2]] * 2


def test_every_receive_on_a_group_that_has_ended_raises(on_backend):
    def body(rank):
        group = dist.new_group([0, 1])
        dist.destroy_process_group(group)
        for _ in range(2):
            with pytest.raises(tpcomm.CommError, match="closed"):
                group.recv([torch.zeros(3)], 1 - rank, 0)

    on_backend(2, body)
