"""Sends and receives of CPU tensors, matched by sender and tag as gloo matches them.

A communicator delivers one peer's messages in the order of sending. So an envelope goes ahead of
each message, and a message that no receive wants yet is set aside. A peer is read only while a
posted receive could match it, by the thread of that peer's queue, which keeps its order.
"""

import json
import math
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tpcomm.bootstrap.deadline import Deadline
from tpcomm.communicator import Communicator
from tpcomm.errors import CommTimeoutError, MismatchError
from tpcomm.work import Work

_ENVELOPE_BYTES = 80
_LOOK_SECONDS = 0.05  # between looks at which receives are posted


class Envelope(NamedTuple):
    tag: int
    dtype: str
    length: int

    @classmethod
    def of(cls, x: Tensor, tag: int) -> "Envelope":
        return cls(tag, str(x.dtype).removeprefix("torch."), x.numel())

    def empty(self) -> Tensor:
        return torch.empty(self.length, dtype=getattr(torch, self.dtype), device="cpu")


def send(comm: Communicator, outputs: object, inputs: list[Tensor], dst: int, tag: int) -> None:
    text = json.dumps(Envelope.of(inputs[0], tag)).encode().ljust(_ENVELOPE_BYTES)
    comm.send(torch.frombuffer(bytearray(text), dtype=torch.uint8), dst)
    comm.send(inputs[0].reshape(-1), dst)


@dataclass(eq=False)
class Receive:
    """A posted receive. The result of its `work` is the rank that sent the message."""

    out: Tensor
    src: int | None  # None for any rank
    tag: int
    work: Work[int] = field(default_factory=Work)
    deadline: Deadline | None = None  # none until the program waits

    def matches(self, src: int, tag: int) -> bool:
        return self.src in (src, None) and self.tag == tag


class _Message(NamedTuple):
    src: int
    envelope: Envelope
    values: Tensor


class Inbox:
    """One rank's posted receives, and the messages that came before their receive."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._lock = threading.Lock()  # for the three below
        self._posted: list[Receive] = []
        self._early: list[_Message] = []
        self._reading: set[int] = set()
        self._thread = threading.local()  # `peer`, on the thread that reads that peer

    def post(self, out: Tensor, src: int | None, tag: int) -> Receive:
        comm, receive = self._comm, Receive(out, src, tag)
        comm.transport_for(out)  # raises once it is closed, before a peer counts as being read
        peers = {peer for peer in range(comm.size) if peer != comm.rank and src in (peer, None)}
        if not peers:
            raise ValueError(f"rank {comm.rank} of {comm.size} cannot receive from rank {src}")
        with self._lock:
            places = (
                at for at, m in enumerate(self._early) if receive.matches(m.src, m.envelope.tag)
            )
            early = None if (place := next(places, None)) is None else self._early.pop(place)
            if early is None:
                self._posted.append(receive)
                peers -= self._reading
                self._reading |= peers
        if early is not None:
            self._deliver(receive, early.src, early.envelope, early.values)
            return receive
        for peer in peers:
            # As on gloo, a program may end with a receive that nothing matches.
            comm.issue(partial(self._read, peer), [], True, ("recv", peer), optional=True)
        return receive

    def start_deadline(self, receive: Receive) -> None:
        receive.deadline = receive.deadline or Deadline(self._comm.timeout)

    def read_in_callback(self, receive: Receive, seconds: float | None) -> None:
        """Before a wait for `receive`. A future's callback holds up the thread that reads a peer,
        so a wait in there does that thread's reading itself."""
        peer = getattr(self._thread, "peer", None)
        if peer is None or receive.src not in (peer, None):
            return
        limit = Deadline(seconds or math.inf)
        while limit.left > 0:
            with self._lock:
                if receive not in self._posted:
                    return
            self._look(peer, [receive])

    def _read(self, peer: int) -> None:
        self._thread.peer = peer
        while wanted := self._wanting(peer):
            self._look(peer, wanted)

    def _look(self, peer: int, wanted: list[Receive]) -> None:
        """Read one message of `peer`, if one comes soon. An error ends all that it could match."""
        try:
            # A blocking read has the deadline, and its errors say what the peer is doing.
            is_awaited = any(each.src == peer and each.deadline for each in wanted)
            if is_awaited or self._comm.wait_for_message(peer, _LOOK_SECONDS):
                self._read_message(peer)
            elif any(each.deadline and each.deadline.left <= 0 for each in wanted):
                raise CommTimeoutError(
                    f"no rank sent rank {self._comm.rank} the message that it awaits from any "
                    f"source in {self._comm.timeout:g} s"
                )
        except Exception as error:
            with self._lock:
                failed = [each for each in self._posted if each.src in (peer, None)]
                self._posted = [each for each in self._posted if each not in failed]
            for receive in failed:
                receive.work.future.set_exception(error)

    def _wanting(self, peer: int) -> list[Receive]:
        """The receives that `peer` could match. If there are none, its reader must end."""
        with self._lock:
            wanted = [each for each in self._posted if each.src in (peer, None)]
            if not wanted:
                self._reading.remove(peer)
            return wanted

    def _read_message(self, peer: int) -> None:
        text = self._comm.recv_(torch.empty(_ENVELOPE_BYTES, dtype=torch.uint8, device="cpu"), peer)
        envelope, values = Envelope(*json.loads(text.numpy().tobytes())), None
        with self._lock:
            receive = self._claim(peer, envelope.tag)
        if receive is None:
            values = self._comm.recv_(envelope.empty(), peer)
            with self._lock:  # a receive may have been posted meanwhile
                if (receive := self._claim(peer, envelope.tag)) is None:
                    self._early.append(_Message(peer, envelope, values))
                    return
        self._deliver(receive, peer, envelope, values)

    def _claim(self, src: int, tag: int) -> Receive | None:
        receive = next((each for each in self._posted if each.matches(src, tag)), None)
        if receive is not None:
            self._posted.remove(receive)
        return receive

    def _deliver(
        self, receive: Receive, src: int, envelope: Envelope, values: Tensor | None
    ) -> None:
        """End `receive`, in a result or an error. Without `values`, they are still to be read."""
        comm, out, room = self._comm, receive.out, Envelope.of(receive.out, receive.tag)
        try:
            with torch.inference_mode(out.is_inference()):
                if values is None and envelope == room and out.is_contiguous():
                    comm.recv_(out.view(-1), src)
                else:
                    self._copy(src, envelope, values, out)
        except Exception as error:
            receive.work.future.set_exception(error)
        else:
            receive.work.future.set_result(src)

    def _copy(self, src: int, sent: Envelope, values: Tensor | None, out: Tensor) -> None:
        comm, room = self._comm, Envelope.of(out, sent.tag)
        if values is None:  # read even if it does not fit, so that the next message is found
            values = comm.recv_(sent.empty(), src)
        if sent != room:
            raise MismatchError(
                f"a message does not fit its receiver: rank {src} sent {sent.dtype}[{sent.length}] "
                f"with tag {sent.tag}, and rank {comm.rank} expects {room.dtype}[{room.length}]"
            )
        out.copy_(values.view(out.shape))
