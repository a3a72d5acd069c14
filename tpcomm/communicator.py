"""The one entry point of each collective: it validates, and hands a transport contiguous memory."""

import json
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor

from tpcomm import registry
from tpcomm._C import is_contiguous_on
from tpcomm.dispatch import Dispatcher
from tpcomm.sharding import Parts, checked_sizes
from tpcomm.transports import operands
from tpcomm.transports.base import NO_SHORTCUTS, Capabilities, Transport
from tpcomm.transports.calls import QueueKey
from tpcomm.transports.timed import Stopwatch

Sizes = Sequence[int] | None


class Communicator:
    """A set of ranks. Get one from `tpcomm.init` or `split`.

    Any thread may call it, one at a time, and all ranks must make its collectives in one order. The
    methods know nothing of autograd; the functions in `tpcomm` do.

    Attributes:
        rank, size: This process's number, from 0, and how many ranks there are.
        local_rank, local_size: The same among the ranks of this host.
        hosts: Each rank's host name.
        device: Where its tensors live. A GPU communicator also takes CPU tensors.
        backend: The name of the transport that was chosen for `device`.
        timeout: The seconds that any one wait may take.
        check: Whether it was opened with `check=True` or TPCOMM_CHECK=1.

    Raises:
        TypeError, ValueError: From any method, for a bad argument. Later calls still work.
        CommError: From any method, if a rank was lost, came late or made another call. Every later
            call raises it too.
    """

    def __init__(
        self, device: torch.device, transport: Transport, cpu: Transport, check: bool = False
    ) -> None:
        """`transport` carries tensors on `device`; `cpu`, which may be the same, CPU tensors."""
        self.group = group = transport.group  # the members, and the control channel between them
        self.rank: int = group.rank
        self.size: int = group.size
        self.device = device
        self.check = check
        self.backend: str = transport.name
        self.timeout: float = group.timeout
        self.hosts = tuple(member.host for member in group.members)
        machines = [member.machine for member in group.members]
        self.local_size = machines.count(machines[self.rank])
        self.local_rank = machines[: self.rank].count(machines[self.rank])
        self._dispatcher = Dispatcher(device, transport, cpu)
        self._closing = ExitStack()
        self._last_checks: list[Callable[[], object]] = []
        self.handle = registry.add(self)  # stands for this communicator in traced graphs

    @property
    def closed(self) -> bool:
        """Whether it was closed, or belongs to the process that this one was forked from."""
        return self._dispatcher.closed

    @property
    def capabilities(self) -> Capabilities:
        """What the transport of `device` can do at present."""
        return self._transport.capabilities

    @property
    def _transport(self) -> Transport:
        return self._dispatcher.transport

    def all_reduce_(self, x: Tensor, op: str = "sum", *, async_op: bool = False) -> Any:
        """Collective. Reduce a tensor over the ranks, in place.

        Args:
            x: A tensor of one shape and dtype on all ranks.
            op: sum, avg, min, max or prod.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            `x`.
        """
        if not async_op:
            if (result := self._dispatcher.shortcuts.all_reduce_(x, op)) is not None:
                return result
        transport = self._dispatcher.route(x)
        operands.check_reduction(x, op)
        return self._dispatcher.issue_in_place(
            x, lambda memory: transport.all_reduce(memory, memory, op), async_op
        )

    def all_reduce(self, x: Tensor, op: str = "sum", *, async_op: bool = False) -> Any:
        """Collective. Reduce a tensor over the ranks, and leave it as it is.

        Args:
            x: A tensor of one shape and dtype on all ranks.
            op: sum, avg, min, max or prod.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            A new contiguous tensor.
        """
        if not async_op:
            if (result := self._dispatcher.shortcuts.all_reduce(x, op)) is not None:
                return result
        transport = self._dispatcher.route(x)
        operands.check_reduction(x, op)

        def call() -> Tensor:
            out = x.new_empty(x.shape)
            transport.all_reduce(operands.contiguous(x), operands.real(out), op)
            return out

        return self._dispatcher.issue(call, [x], async_op)

    def broadcast_(self, x: Tensor, root: int = 0, *, async_op: bool = False) -> Any:
        """Collective. Overwrite a tensor with one rank's.

        Args:
            x: A tensor of one shape and dtype on all ranks.
            root: The rank whose values all get.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            `x`.
        """
        if not async_op:
            if (result := self._dispatcher.shortcuts.broadcast_(x, root)) is not None:
                return result
        root = self._checked_rank("root", root)
        transport = self._dispatcher.route(x)
        return self._dispatcher.issue_in_place(
            x, lambda memory: transport.broadcast(memory, root), async_op
        )

    def all_gather(
        self,
        x: Tensor,
        dim: int = 0,
        sizes: Sizes = None,
        *,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Collective. Join the ranks' tensors, in rank order.

        Args:
            x: This rank's part.
            dim: The dimension to join along.
            sizes: Each rank's length along `dim`, if they differ.
            out: A tensor of the result's shape, dtype and device, to write into.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            The joined tensor.
        """
        if not async_op and sizes is None and type(dim) is int and dim == 0:
            if (result := self._dispatcher.shortcuts.all_gather(x, out)) is not None:
                return result
        transport = self._dispatcher.route(x)
        parts = Parts.of_part(x.shape or (1,), dim, sizes, self.rank, self.size)
        result = operands.output(out, x, parts.shape)

        def gather(memory: Tensor) -> None:
            src, blocks = operands.contiguous(x), operands.real_parts(parts, x)
            dst = memory if blocks.consecutive else torch.empty_like(memory)
            transport.all_gather(operands.gather_source(src, dst, blocks, transport), dst, blocks)
            if dst is not memory:
                operands.join_blocks(dst, blocks, memory)

        return self._dispatcher.issue_in_place(result, gather, async_op, x)

    def reduce_scatter(
        self,
        x: Tensor,
        dim: int = 0,
        sizes: Sizes = None,
        *,
        op: str = "sum",
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Collective. Reduce a tensor over the ranks, and keep this rank's part.

        Args:
            x: A tensor of one shape and dtype on all ranks.
            dim: The dimension to cut along.
            sizes: Each rank's length along `dim`. By default, as `torch.tensor_split` cuts.
            op: sum, avg, min, max or prod.
            out: A tensor of the result's shape, dtype and device, to write into.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            This rank's part of the reduction.
        """
        if not async_op and sizes is None and type(dim) is int and dim == 0:
            if (result := self._dispatcher.shortcuts.reduce_scatter(x, op, out)) is not None:
                return result
        transport = self._dispatcher.route(x)
        operands.check_reduction(x, op)
        parts = Parts.of_whole(x.shape, dim, sizes, self.size)
        result = operands.output(out, x, parts.part_shape(self.rank))

        def scatter(memory: Tensor) -> None:
            blocks = operands.real_parts(parts, x)
            src = operands.apart_from(operands.cut_blocks(x, blocks), memory)
            transport.reduce_scatter(src, memory, blocks, op)

        return self._dispatcher.issue_in_place(result, scatter, async_op, x)

    def all_to_all(
        self,
        x: Tensor,
        *,
        send_sizes: Sizes = None,
        recv_sizes: Sizes = None,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Collective. Send part r of a tensor, cut along dimension 0, to rank r.

        Args:
            x: The parts to send, in rank order.
            send_sizes: Their lengths. By default, as `torch.tensor_split` cuts.
            recv_sizes: The lengths that arrive. Without it, all ranks must cut alike.
            out: A tensor of the result's shape, dtype and device, to write into.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            The parts that arrived, joined in rank order.
        """
        if not async_op and send_sizes is recv_sizes is None:
            if (result := self._dispatcher.shortcuts.all_to_all(x, out)) is not None:
                return result
        return self._all_to_all(x, send_sizes, recv_sizes, out, async_op)

    def _all_to_all(
        self,
        x: Tensor,
        send_sizes: Sizes,
        recv_sizes: Sizes,
        out: Tensor | None = None,
        async_op: bool = False,
        layout: Parts | None = None,
    ) -> Any:
        """`layout` is what the ranks must agree on, if `x` is another tensor's parts, flattened."""
        transport = self._dispatcher.route(x)
        sent = Parts.of_whole(x.shape, 0, send_sizes, self.size)
        if recv_sizes is None:
            recv_sizes = [sent.sizes[self.rank]] * self.size
        lengths = checked_sizes(recv_sizes, self.size)
        received = Parts((sum(lengths), *x.shape[1:]), 0, lengths)
        counts = [operands.real_parts(parts, x).counts for parts in (sent, received)]

        def exchange(memory: Tensor) -> None:
            src = operands.apart_from(operands.contiguous(x), memory)
            transport.all_to_all(src, memory, counts[0], counts[1], layout)

        return self._dispatcher.issue_in_place(
            operands.output(out, x, received.shape), exchange, async_op, x
        )

    def send(self, x: Tensor, dst: int, *, async_op: bool = False) -> Any:
        """Send a tensor to one rank. It may wait until that rank calls `recv_`.

        Args:
            x: The message.
            dst: Another rank.
            async_op: Return at once, with a `Work` whose `wait` gives the result.
        """
        transport, dst = self._dispatcher.route(x), self._checked_peer("dst", dst)
        queue = ("send", dst)
        return self._dispatcher.issue(
            lambda: transport.send(operands.contiguous(x), dst), [x], async_op, queue
        )

    def recv_(self, x: Tensor, src: int, *, async_op: bool = False) -> Any:
        """Receive the next tensor that one rank sends here.

        Args:
            x: A tensor of the message's shape and dtype, to overwrite.
            src: Another rank.
            async_op: Return at once, with a `Work` whose `wait` gives the result.

        Returns:
            `x`.
        """
        transport, src = self._dispatcher.route(x), self._checked_peer("src", src)
        queue = ("recv", src)
        return self._dispatcher.issue_in_place(
            x, lambda memory: transport.recv(memory, src), async_op, queue=queue
        )

    def wait_for_message(self, src: int, seconds: float) -> bool:
        """Wait until one rank has begun to send a CPU tensor here, and leave it for `recv_`.

        Args:
            src: Another rank.
            seconds: How long to wait. It is no error if they pass.

        Returns:
            Whether `recv_` would start at once: with the message, or with that rank's failure.
        """
        self._dispatcher.check_open()
        return self._dispatcher.cpu.wait_for_message(self._checked_peer("src", src), seconds)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Collective. Wait, on the host, until every rank is here.

        Args:
            async_op: Return at once, with a `Work` whose `wait` gives the result.
        """
        self._dispatcher.check_open()
        if self._dispatcher.cpu is not self._transport:
            self._transport.raise_if_failed()
        return self._dispatcher.issue(self._dispatcher.cpu.barrier, [], async_op)

    def synchronize(self, *, messages: bool = True) -> None:
        """Wait for this rank's calls, by the deadline, and raise if one of them failed.

        This is the verdict on calls that returned before they had run: those on a GPU, and those
        with `async_op` that nothing has waited for.

        Args:
            messages: Also wait for asynchronous sends and receives. A library passes False, since
                its caller may have a receive pending.
        """
        self._dispatcher.synchronize(messages)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Collective. Share a setting, a status or another small fact.

        Args:
            value: Anything that `json.dumps` takes.

        Returns:
            Every rank's value, in rank order, as `json.loads` gives it.
        """
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = self.all_gather(torch.tensor([len(text)], device="cpu")).tolist()
        texts = self.all_gather(text, sizes=sizes).split(sizes)
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Collective. Allocate memory that the peers can reach: collectives on it stage nothing.

        Args:
            shape: The same on all ranks.
            dtype: By default, torch's.

        Returns:
            An uninitialised tensor; an ordinary one where the transport shares no memory.
        """
        self._dispatcher.check_open()
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype is {dtype!r}: give the shape as one tuple, then a torch.dtype")
        if min(lengths, default=0) < 0 or math.prod(lengths) * dtype.itemsize >= 2**48:
            raise ValueError(f"cannot allocate a {dtype} tensor of shape {lengths}")
        return self._dispatcher.issue(
            lambda: self._transport.empty(lengths, dtype, self.device), [], False
        )

    def split(self, color: int | None, key: int = 0) -> Any:
        """Collective. Divide the ranks into new communicators.

        Args:
            color: Ranks with one color share a communicator. With None this rank joins none.
            key: Orders the ranks of a color; equal keys keep their order.

        Returns:
            This rank's new communicator, or None.
        """
        color = None if color is None else operator.index(color)
        choices = self.all_gather_json([color, operator.index(key)])
        ranks = [r for r in range(self.size) if color is not None and choices[r][0] == color]
        ranks.sort(key=lambda r: choices[r][1])
        group, usual_cpu = self.group.subgroup(ranks), self._dispatcher.cpu
        with ExitStack() as unfinished:  # the group would keep the control channel open
            if group is not None:
                unfinished.callback(group.close)
            if (transport := self._transport.split(group, ranks)) is not None:
                unfinished.callback(transport.close)
            cpu = transport if usual_cpu is self._transport else usual_cpu.split(group, ranks)
            unfinished.pop_all()
        return (
            None
            if transport is None or cpu is None
            else Communicator(self.device, transport, cpu, self.check)
        )

    def timed(self) -> AbstractContextManager[Stopwatch]:
        """Collective. Time the calls inside a `with` block, where fused ops run unfused.

        Returns:
            A context manager whose value counts the `seconds` spent in calls.
        """
        return self._dispatcher.timed()

    def before_close(self, callback: Callable[[], object]) -> None:
        """Have `close` call `callback` first. NCCL cannot close while a graph holds its calls."""
        self._closing.callback(callback)

    def after_close(self, check: Callable[[], object]) -> None:
        """Have `close` call `check` last, if every call has succeeded and it may raise."""
        self._last_checks.append(check)

    def close(self) -> None:
        """Finish the calls in flight and free everything. Closing twice is harmless.

        Raises:
            CommError: If a call failed, and nothing has raised that yet. All is freed even so.
        """
        self._close(None, raises=True)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, error_type: type | None, error: object = None, *_: object) -> None:
        if error_type is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
        else:  # after an error, the peers may never complete the calls in flight
            self._close(0, raises=False)

    def _close(self, grace: float | None, *, raises: bool) -> None:
        if registry.remove(self.handle):
            checks, self._last_checks = self._last_checks, []
            try:
                self._closing.close()
            finally:
                self._dispatcher.close(grace, raises=raises)
            for check in checks if raises and not self._transport.was_aborted() else ():
                check()

    def _whereabouts(self) -> dict[registry.Process, registry.Whereabouts]:
        transports = self._transport, self._dispatcher.cpu
        ahead = {rank for each in transports for rank in each.ranks_ahead()}
        gone = {rank for each in transports for rank in each.ranks_gone()}
        return {
            (each.machine, each.pid): "gone" if rank in gone else "ahead" if rank in ahead else None
            for rank, each in enumerate(self.group.members)
        }

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.size}, {self.backend}, {self.device})"

    def __deepcopy__(self, memo: dict) -> "Communicator":
        return self  # a copied model stays on the same ranks

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle a Communicator, or a sharded model, which holds one and only this "
            "rank's shards: use tpcomm.save, or pickle tpcomm.full_state_dict(model)"
        )

    def issue(
        self,
        call: Callable[[], Any],
        tensors: Sequence[Tensor],
        async_op: bool,
        queue: QueueKey = None,
        *,
        optional: bool = False,
        any_order: bool = False,
    ) -> Any:
        """For layers above: run several blocking calls of this communicator as one call.

        Args:
            call: Makes those calls, which all belong to `queue`.
            tensors: Those that it touches.
            async_op: Return at once, with a `Work` whose `wait` gives the result.
            queue: None for collectives; else `("send", peer)` or `("recv", peer)`.
            optional: `close` drops that queue's calls, and only `wait` raises their failures.
            any_order: That queue's calls may come from several threads at once.

        Returns:
            What `call` returns.
        """
        self._dispatcher.check_open()
        if optional:
            self._dispatcher.queue(queue).is_optional = True
        if any_order:
            self._dispatcher.queue(queue).callers.may_race = True
        return self._dispatcher.issue(call, tensors, async_op, queue)

    def transport_for(self, x: Tensor) -> Transport:
        """For fused ops: the transport of `x`, with earlier asynchronous collectives ordered."""
        if self._dispatcher.shortcuts is not NO_SHORTCUTS and is_contiguous_on(x, None):
            return self._dispatcher.cpu
        self._dispatcher.drain()
        return self._dispatcher.route(x)

    def _message_transport(self, x: Tensor, peer: int) -> Transport:
        """For the torch.distributed backend, whose messages have tags."""
        self._checked_peer("the peer", peer)
        return self._dispatcher.route(x)

    def _disown(self) -> None:
        self._dispatcher.disown()

    def _checked_rank(self, argument: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{argument} is {rank}, but ranks run from 0 to {self.size - 1}")
        return operator.index(rank)

    def _checked_peer(self, argument: str, rank: int) -> int:
        if rank == self.rank:
            raise ValueError(f"{argument} is {rank}, which is this rank itself")
        return self._checked_rank(argument, rank)
