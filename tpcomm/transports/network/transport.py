"""Collectives over a `Link`: what the gloo, MPI and hierarchical transports share.

The libraries' own reductions round 16-bit floats at every step or lack them, lose NaNs in min and
max, and do not say whom they wait for. So the libraries only move bytes, each part straight to
the rank that reduces it.

A tag is too short for a call's digest. So the first time that a queue has a call of some digest,
the ranks compare it in full, and all give it the next free index. A message's label holds that
index and the call's number. So ranks that make different calls move no data, at no further cost to
those that agree. They wait, and after a moment ask each other which call they are in. A send may
end although no receive has its tag, so in a collective every rank also receives, if only a byte.
"""

import threading
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from tpcomm.blame import State, failed_earlier, miscount, mismatch, two_threads
from tpcomm.bootstrap.deadline import Deadline
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError, CommTimeoutError, MismatchError
from tpcomm.sharding import Parts, split_sizes
from tpcomm.transports.base import NO_SHORTCUTS, Transport
from tpcomm.transports.calls import Call, QueueKey, all_to_all_call
from tpcomm.transports.network.arithmetic import reduce_into
from tpcomm.transports.network.failure_detector import Entry, FailureDetector
from tpcomm.transports.network.link import Link, LinkError, Messages, poll_until
from tpcomm.transports.network.shortcuts import OneRound, SumShortcuts
from tpcomm.transports.recoding import for_sums_that_wrap

CHUNK_BYTES = 16 << 20  # reductions go chunk by chunk, which bounds their scratch memory
ONE_ROUND_BYTES = 128 << 10  # up to here, sending everything to everyone beats two rounds
KEPT_BYTES = 256 << 10  # scratch memory from here up is kept: malloc would map it anew each time
KNOWN_CALLS = 1023  # digests with an index, in each queue. With one more, all are forgotten
_COMPARING = 0  # the index of the messages that compare a call
_RECORD_BYTES = 256  # such a message: the call's digest, then as much of its text as fits
_FIRST_QUESTION_SECONDS = 0.2  # a call that has waited so long asks; then at twice that, and so on
_LIVENESS_SECONDS = 1.0  # between looks at a silent sender, each of which costs gloo some memory


class _Hopeless(Exception):
    """What is known of the other ranks shows that this call cannot finish."""


class NetworkTransport(Transport):
    """The public methods record the call and stage CUDA tensors through the host.

    The private ones of the same names do the work, on flat host tensors.
    """

    def __init__(self, group: Group, link: Link) -> None:
        super().__init__(group)
        self._link = link
        self._everyone = range(self.size)
        self._detector = FailureDetector(group, link)
        self._callers: dict[QueueKey, object] = {}  # taken in one step, so by one thread only
        self._active: dict[QueueKey, Entry] = {}
        self._indices: dict[QueueKey, dict[int, int]] = defaultdict(dict)  # by digest
        self._intrusion: CommError | None = None  # a second caller came while the first was inside
        self._signal = torch.ones(1, dtype=torch.uint8, device="cpu")  # goes ahead of each send
        self._announced: set[int] = set()  # peers whose signal was taken, but not their message
        self._seen_alive: dict[int, float] = {}
        self._kept: dict[str, Tensor] = {}
        self._ending = threading.RLock()
        self._failure: CommError | None = None

    def _take_shortcuts(self) -> None:
        """For a subclass whose `all_reduce` is this one."""
        if self.size > 1:
            most = CHUNK_BYTES if self.size == 2 else ONE_ROUND_BYTES // (self.size - 1)
            self.shortcuts = SumShortcuts(self.sum_in_one_round, self.rank, self.size, most)

    def all_reduce(self, src: Tensor, dst: Tensor, op: str) -> None:
        with self._during(Call("all_reduce", src.dtype, src.shape, op)):
            result = _landing(dst)
            recoding = for_sums_that_wrap(src.dtype, op, self.size)
            for mine, out in chunks(_on_host(src), result):
                if recoding is None:
                    self._all_reduce(mine, out, op)
                else:
                    self._all_reduce(integers := recoding.encode(mine), integers, recoding.op)
                    recoding.decode(integers, out)
            _deliver(result, dst)

    def broadcast(self, x: Tensor, root: int) -> None:
        with self._during(Call("broadcast", x.dtype, x.shape, rank=root)):
            data = _on_host(x) if root == self.rank else _landing(x)
            self._broadcast(data, root)
            _deliver(data, x)

    def all_gather(self, src: Tensor, dst: Tensor, parts: Parts) -> None:
        with self._during(Call("all_gather", src.dtype, parts=parts)):
            result = _landing(dst)
            self._all_gather(_on_host(src), result.split_with_sizes(parts.counts))
            _deliver(result, dst)

    def reduce_scatter(self, src: Tensor, dst: Tensor, parts: Parts, op: str) -> None:
        with self._during(Call("reduce_scatter", src.dtype, op=op, parts=parts)):
            result = _landing(dst)
            blocks = _on_host(src).split_with_sizes(parts.counts)
            recoding = for_sums_that_wrap(src.dtype, op, self.size)
            for out, *pieces in chunks(result, *blocks, share=self.size):
                if recoding is None:
                    self._reduce_scatter(pieces, out, op)
                else:
                    terms = [recoding.encode(piece) for piece in pieces]
                    integers = torch.empty_like(terms[self.rank])
                    self._reduce_scatter(terms, integers, recoding.op)
                    recoding.decode(integers, out)
            _deliver(result, dst)

    def all_to_all(
        self,
        src: Tensor,
        dst: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        layout: Parts | None = None,
    ) -> None:
        with self._during(all_to_all_call(src, layout)):
            self._compare_counts(send_counts, recv_counts)
            result = _landing(dst)
            blocks = _on_host(src).split_with_sizes(send_counts)
            self._all_to_all(blocks, result.split_with_sizes(recv_counts))
            _deliver(result, dst)

    def send(self, x: Tensor, dst: int, tag: int = 0) -> None:
        with self._during(Call("send", x.dtype, x.shape, rank=dst, tag=tag), ("send", dst)):
            self._send(_on_host(x).view(x.shape), dst, tag)

    def recv(self, x: Tensor, src: int, tag: int = 0) -> None:
        with self._during(Call("recv", x.dtype, x.shape, rank=src, tag=tag), ("recv", src)):
            result = _landing(x)
            self._recv(result.view(x.shape), src, tag)
            _deliver(result, x)

    def barrier(self) -> None:
        with self._during(Call("barrier")):
            self._barrier(self._everyone)

    def wait_for_message(self, src: int, seconds: float) -> bool:
        def is_ready() -> bool:
            if self._failure or self._detector.alarm or self._is_announced(src):
                return True
            if time.monotonic() - self._seen_alive.get(src, 0) > _LIVENESS_SECONDS:
                if self._detector.is_dead(src):
                    return True
                self._seen_alive[src] = time.monotonic()
            return False

        try:
            return poll_until(is_ready, lambda: None, seconds)
        except LinkError:
            return True

    def _is_announced(self, src: int) -> bool:
        if src not in self._announced and self._link.take_signal(src):
            self._announced.add(src)
        return src in self._announced

    def _uses_signals(self, peer: int) -> bool:
        """Whether a signal on the link announces each message between this rank and `peer`."""
        return True

    def _begin_collective(self, call: Call) -> None:
        """For a subclass to compare `call` with ranks that get none of its tagged messages."""

    def _begin_message(self, entry: Entry, direction: str, peer: int) -> None:
        if direction == "send" and self._uses_signals(peer):
            signal = [(peer, self._signal)]
            self._link.transfer(signal, [], None, self._checker(entry, signal, []))
        elif self._uses_signals(peer):
            self._is_announced(peer)  # the sender may be waiting for this first look

    def _end_message(self, entry: Entry, direction: str, peer: int) -> None:
        if direction == "recv" and self._uses_signals(peer):
            # The signal was sent ahead of the message, so it is here or about to be.
            check = self._checker(entry, [], [(peer, self._signal)])
            poll_until(partial(self._is_announced, peer), check)
            self._announced.remove(peer)

    def start_comparing(self) -> None:
        self.capabilities = self.capabilities._replace(compares_calls=True)
        self.shortcuts = NO_SHORTCUTS

    def fail(self, error: CommError) -> None:
        self._intrusion = self._intrusion or error

    def split(self, group: Group | None, ranks: Sequence[int]) -> Transport | None:
        if group is None:
            return None
        transport = self._open_like(group)
        if self.capabilities.compares_calls:
            transport.start_comparing()
        return transport

    @abstractmethod
    def _open_like(self, group: Group) -> Transport:
        """Collective over `group`, some of these ranks. A transport on the same kind of link."""

    def ranks_ahead(self) -> set[int]:
        return self._detector.ranks_ahead()

    def ranks_gone(self) -> set[int]:
        return self._detector.ranks_gone()

    def raise_if_failed(self) -> None:
        if failure := self._failure or self._intrusion:
            raise failed_earlier(failure)

    def close(self) -> None:
        state: State = "failed" if self._intrusion else "interrupted" if self._active else "closed"
        leave = partial(self._detector.leave, state, self._intrusion)
        self._end(CommError("the communicator is closed"), leave)

    @contextmanager
    def _during(self, call: Call, queue: QueueKey = None) -> Iterator[None]:
        """Count the block as `call`, keep other callers out of its queue, and explain a failure."""
        entry = self._enter(call, queue)
        try:
            if self._detector.alarm or self._intrusion:
                raise _Hopeless
            if queue is not None:
                self._begin_message(entry, *queue)
            if self.capabilities.compares_calls:
                self._compare(entry)
            if queue is None:
                self._begin_collective(call)
            if queue is None or self._uses_signals(queue[1]):
                self._index(entry, call.digest)
            yield
            if queue is not None:
                self._end_message(entry, *queue)
            if self._intrusion:  # which thread's call has met which of the peers' is unknown
                raise _Hopeless
        except BaseException as error:
            self._fail(entry, error)
        finally:
            del self._active[queue], self._callers[queue]

    def sum_in_one_round(self, plan: OneRound, x: Tensor, out: Tensor) -> None:
        """`all_reduce`, with all that depends only on the call worked out before.

        It sends the same messages, so ranks may differ in which of the two they call.
        """
        entry = self._enter(plan.call, None)
        try:
            if self._detector.alarm or self._intrusion:
                raise _Hopeless
            label = _label(entry, self._index(entry, plan.digest))
            sends = [(peer, x) for peer, _ in plan.receives]
            check = self._checker(entry, sends, plan.receives)
            self._link.transfer(sends, plan.receives, label, check)
            plan.sum_into(out, x)
            if self._intrusion:
                raise _Hopeless
        except BaseException as error:
            self._fail(entry, error)
        finally:
            del self._active[None], self._callers[None]

    def _enter(self, call: Call, queue: QueueKey) -> Entry:
        if self._failure is not None:
            raise failed_earlier(self._failure)
        if self._callers.setdefault(queue, token := [call]) is not token:
            # The first caller leaves the group. This may be a signal handler in the midst of it.
            self._intrusion = two_threads(self.group, str(call))
            raise CommError(str(self._intrusion))
        entry = self._active[queue] = self._detector.begin(call, queue)
        return entry

    def _fail(self, entry: Entry, error: BaseException) -> NoReturn:
        if isinstance(error, _Hopeless | LinkError | CommError):
            leave = partial(self._detector.fail, entry, self._intrusion or self._cause(error))
            raise self._end(CommError(f"{entry} has failed"), leave) from None
        failure = CommError(f"{entry} was interrupted by {error!r}")
        self._end(failure, partial(self._detector.leave, "interrupted"))
        raise error

    def _cause(self, error: Exception) -> CommError | None:
        """None if `error` only follows from what another rank did."""
        if isinstance(error, CommError):
            return error
        return None if isinstance(error, _Hopeless) or self._detector.alarm else CommError(error)

    def _end(self, failure: CommError, leave: Callable[[], CommError | None]) -> CommError:
        """Leave the group, once. Gives the error of every later call: `leave`'s, or `failure`."""
        with self._ending:
            if self._failure is None:
                self._failure = failure
                try:
                    self._failure = leave() or failure
                finally:
                    is_orderly = self._detector.state == "closed"
                    self._release(not is_orderly and not isinstance(self._failure, MismatchError))
            return type(self._failure)(str(self._failure))

    def _release(self, stranded: bool) -> None:
        self._link.close(stranded=stranded, quiet=self._detector.has_heard_all and not self._active)
        self._kept.clear()
        self.shortcuts = NO_SHORTCUTS

    def _index(self, entry: Entry, digest: int) -> int:
        """That of the call's `digest`. The ranks' tables stay equal, as they compare each entry."""
        indices = self._indices[entry.queue]
        if digest not in indices:
            if not self.capabilities.compares_calls:
                self._compare(entry)
            if len(indices) == KNOWN_CALLS:
                indices.clear()
            indices[digest] = len(indices) + 1
        return indices[digest]

    def _compare(self, entry: Entry) -> None:
        """By messages whose labels are the same whatever the call.

        Of a message, only the receiver learns that it differs.
        """
        record = f"{entry.call.digest} {entry}".encode()[:_RECORD_BYTES].ljust(_RECORD_BYTES)
        mine = torch.frombuffer(bytearray(record), dtype=torch.uint8)
        if entry.queue is None:
            records = dict(enumerate(self._stacked(mine, index=_COMPARING)))
        elif entry.queue[0] == "send":
            return self._transfer([(entry.queue[1], mine)], [], entry.queue, index=_COMPARING)
        else:
            records = {self.rank: mine, entry.queue[1]: torch.empty_like(mine)}
            self._transfer([], list(records.items()), entry.queue, index=_COMPARING)
        calls = {r: bytes(x.numpy()).decode().rstrip().split(" ", 1) for r, x in records.items()}
        if len({digest for digest, _ in calls.values()}) > 1:
            raise mismatch(self.group, {rank: text for rank, (_, text) in calls.items()})

    def _compare_counts(self, sent: Sequence[int], expected: Sequence[int]) -> None:
        """Of an all-to-all. Every rank checks every pair, so all raise alike."""
        sends, expects = self._stacked(torch.tensor([sent, expected], device="cpu")).unbind(1)
        for src, dst in (sends != expects.T).nonzero().tolist():
            call = str(self._active[None])
            raise miscount(self.group, call, src, int(sends[src, dst]), dst, int(expects[dst, src]))

    def _stacked(self, mine: Tensor, index: int | None = None) -> Tensor:
        """Every rank's tensor, stacked in rank order."""
        stacked = mine.expand(self.size, *mine.shape).clone()
        sends = [(peer, mine) for peer in self._everyone]
        self._transfer(sends, list(enumerate(stacked)), index=index)
        return stacked

    def _scratch(self, use: str, count: int, dtype: torch.dtype) -> Tensor:
        """For collectives only. The next call with the same `use` may get the same memory."""
        nbytes = count * dtype.itemsize
        if nbytes < KEPT_BYTES:
            return torch.empty(count, dtype=dtype, device="cpu")
        memory = self._kept.get(use)
        if memory is None or len(memory) < nbytes:
            with torch.inference_mode(False):  # or later calls outside the mode could not write it
                memory = self._kept[use] = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return memory[:nbytes].view(dtype)

    def _transfer(
        self, sends: Messages, receives: Messages, queue: QueueKey = None, index: int | None = None
    ) -> None:
        """Messages to this rank itself are left out. A byte goes in place of an empty one."""
        rank, entry = self.rank, self._active[queue]
        sends = [(peer, _never_empty(x)) for peer, x in sends if peer != rank]
        receives = [(peer, _never_empty(x)) for peer, x in receives if peer != rank]
        if not sends and not receives:
            return
        label = _label(entry, self._index(entry, entry.call.digest) if index is None else index)
        self._link.transfer(sends, receives, label, self._checker(entry, sends, receives))

    def _checker(self, entry: Entry, sends: Messages, receives: Messages) -> Callable[[], None]:
        """What a wait for these messages calls now and then. It raises to end the wait."""
        deadline, question = None, _FIRST_QUESTION_SECONDS

        def check() -> None:
            nonlocal deadline, question
            deadline = deadline or Deadline(self.group.timeout)
            awaited = {peer for peer, _ in [*sends, *receives]}
            if self._failure or self._intrusion or self._detector.is_hopeless(entry, awaited):
                raise _Hopeless
            waited = deadline.seconds - deadline.left
            if waited >= deadline.seconds:
                raise CommTimeoutError(f"{entry} timed out after {deadline.seconds:g} s")
            if waited >= question:
                question = 2 * waited
                self._detector.ask(awaited)

        return check

    def _all_reduce(self, src: Tensor, dst: Tensor, op: str) -> None:
        self._all_reduce_among(self._everyone, src, dst, op)

    def _all_reduce_among(self, team: Sequence[int], src: Tensor, dst: Tensor, op: str) -> None:
        """`src` may hold partial results, in a wider dtype than that of `dst`."""
        is_pair = len(team) <= 2 and src.dtype == dst.dtype  # one round then sends no more
        if is_pair or src.nbytes * (len(team) - 1) <= ONE_ROUND_BYTES:
            self._reduce_from(team, src, [(peer, src) for peer in team], dst, op)
            return
        sizes, place = split_sizes(src.numel(), len(team)), team.index(self.rank)
        pieces, results = src.split_with_sizes(sizes), dst.split_with_sizes(sizes)
        mine = results[place]
        self._reduce_from(team, pieces[place], list(zip(team, pieces, strict=True)), mine, op)
        self._transfer([(peer, mine) for peer in team], list(zip(team, results, strict=True)))

    def _reduce_from(
        self, team: Sequence[int], mine: Tensor, sends: Messages, out: Tensor, op: str
    ) -> None:
        """Reduce `mine` with a term from each other rank of `team`, while `sends` go out."""
        sizes = [len(mine)] * (len(team) - 1)
        terms = list(self._scratch("terms", sum(sizes), mine.dtype).split_with_sizes(sizes))
        terms.insert(team.index(self.rank), mine)
        self._transfer(sends, list(zip(team, terms, strict=True)))
        reduce_into(out, terms, op, self.size)

    def _broadcast(self, x: Tensor, root: int) -> None:
        self._broadcast_among(self._everyone, x, root)

    def _broadcast_among(self, team: Sequence[int], x: Tensor, root: int) -> None:
        """A binomial tree, so that the root's link does not carry a copy for every rank."""
        first = team.index(root)
        order = [*team[first:], *team[:first]]
        place = order.index(self.rank)
        if place:  # the empty message to the parent shows that both are in the same call
            parent = order[place - (1 << place.bit_length() - 1)]
            self._transfer([(parent, x[:0])], [(parent, x)])
        places = [place + (1 << bit) for bit in range(place.bit_length(), len(team).bit_length())]
        children = [order[child] for child in places if child < len(team)]
        self._transfer([(child, x) for child in children], [(child, x[:0]) for child in children])

    def _all_gather(self, src: Tensor, blocks: Sequence[Tensor]) -> None:
        self._transfer([(peer, src) for peer in self._everyone], list(enumerate(blocks)))
        blocks[self.rank].copy_(src)

    def _reduce_scatter(self, blocks: Sequence[Tensor], dst: Tensor, op: str) -> None:
        self._reduce_from(self._everyone, blocks[self.rank], list(enumerate(blocks)), dst, op)

    def _all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        self._transfer(list(enumerate(outgoing)), list(enumerate(incoming)))
        incoming[self.rank].copy_(outgoing[self.rank])

    def _send(self, x: Tensor, dst: int, tag: int) -> None:
        self._transfer([(dst, x)], [], ("send", dst))

    def _recv(self, x: Tensor, src: int, tag: int) -> None:
        self._transfer([], [(src, x)], ("recv", src))

    def _barrier(self, team: Sequence[int]) -> None:
        tokens = torch.zeros(self.size, 1, dtype=torch.uint8, device="cpu").unbind()
        sends = [(peer, tokens[self.rank]) for peer in team]
        self._transfer(sends, [(peer, tokens[peer]) for peer in team])


def chunks(*tensors: Tensor, share: int = 1) -> Iterator[Sequence[Tensor]]:
    """Flat tensors of one dtype, cut at the same places into pieces of `CHUNK_BYTES / share`."""
    step = CHUNK_BYTES // share // tensors[0].itemsize
    longest = max(x.numel() for x in tensors)
    if longest <= step:
        yield tensors
        return
    for start in range(0, longest, step):
        yield [x[start : start + step] for x in tensors]


def _label(entry: Entry, index: int) -> int:
    """The lowest bit keeps messages apart from the collective that may run beside them."""
    return 2 * (entry.number * (KNOWN_CALLS + 1) + index) + (entry.queue is not None)


def _never_empty(x: Tensor) -> Tensor:
    return x if x.numel() else torch.zeros(1, dtype=torch.uint8, device="cpu")


def _on_host(x: Tensor) -> Tensor:
    flat = x if x.ndim == 1 else x.view(-1)
    return flat if x.is_cpu else flat.cpu()


def _landing(x: Tensor) -> Tensor:
    """Flat host memory for the new values of `x`, which `_deliver` puts in place."""
    return _on_host(x) if x.is_cpu else torch.empty(x.numel(), dtype=x.dtype, device="cpu")


def _deliver(landing: Tensor, x: Tensor) -> None:
    if not x.is_cpu:
        x.view(-1).copy_(landing)
