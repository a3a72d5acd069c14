"""Finds out what the other ranks of a network transport are doing, so that errors can name them.

A rank that fails or closes sends each peer a last note about itself, and a thread on each rank
answers with that rank's own. A rank whose call is slow asks those that it awaits in the same way,
and so learns if they made another call. The notes travel on the link, not through the store, whose
host may be the rank at fault. No answer means a dead or stopped rank, or a cut link.
"""

import json
import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tpcomm.blame import Failure, State, Status, blame
from tpcomm.bootstrap.deadline import Deadline
from tpcomm.bootstrap.group import Group
from tpcomm.bootstrap.processes import is_running
from tpcomm.errors import CommError
from tpcomm.transports.calls import Call, QueueKey
from tpcomm.transports.network.link import NOTE_BYTES, POLL_SECONDS, Link

ANSWER_SECONDS = 2.0  # how long a silent rank is given
_TEXT_LIMIT = 400  # five texts and the rest of a note fit in NOTE_BYTES
_HISTORY = 64  # calls of each queue that a rank remembers: small sends let it run ahead

# A rank has one question at a time out to a peer, and sends nothing after its last note.
Purpose = Literal["question", "answer", "last"]


class Entry(NamedTuple):
    """A call that this rank has begun."""

    call: Call
    queue: QueueKey
    number: int

    def __str__(self) -> str:
        return self.call.numbered(self.number)


class Note(NamedTuple):
    """What a rank says of itself to one peer."""

    purpose: Purpose
    state: State
    failure: list[str] | None
    last_call: str  # in any queue
    dead: list[int]  # ranks that it knows to be dead
    # For collectives, its sends to the reader, and its receives from the reader: how many it has
    # begun, and the text and digest of the last. An answer stops at the call that was asked about.
    begun: list[int]
    texts: list[str]
    digests: list[int]


class FailureDetector:
    """One rank's record of its own calls, and of the notes that its peers have sent."""

    def __init__(self, group: Group, link: Link) -> None:
        self._group = group
        self._link = link
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        self._begun: dict[QueueKey, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._last: Entry | None = None
        self.state: State = "open"
        self._failure: Failure | None = None
        self._dead: set[int] = set()
        self._last_notes: dict[int, Note] = {}
        self._progress: dict[int, Note] = {}  # each peer's latest question or answer
        self._asked: set[int] = set()  # peers that owe an answer
        self._told: set[int] = set()  # peers that were sent the last note
        self._lock = threading.RLock()  # for the notes
        self._differing: dict[tuple[QueueKey, int, int], Status] = {}  # by call and peer
        self.alarm = False  # some peer has failed, so no later call can be trusted to end
        self._stopping = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="tpcomm notes", daemon=True)
        self._listener.start()

    @property
    def has_heard_all(self) -> bool:
        """Whether no more notes can come."""
        return len(self._last_notes) == len(self._peers)

    def begin(self, call: Call, queue: QueueKey) -> Entry:
        """Number `call`. After an alarm it will not run, and the peers are not told of it."""
        begun = self._begun[queue]
        entry = Entry(call, queue, begun[-1].number + 1 if begun else 1)
        if not self.alarm:
            self._last = entry
            begun.append(entry)
        return entry

    def ask(self, peers: Iterable[int]) -> None:
        """Have `peers` say which call they are in, for a later `is_hopeless`."""
        with self._lock:
            for peer in set(peers) - self._asked:
                self._asked.add(peer)
                self._send(peer, "question")

    def is_hopeless(self, entry: Entry, awaited: Iterable[int]) -> bool:
        """Whether waiting any longer for the ranks in `awaited` is of no use."""
        for peer in awaited:
            status = self._status(peer, entry)
            if status.differs:  # a peer that has gone on may soon replace this note
                self._differing[entry.queue, entry.number, peer] = status
            if status.differs or (status.absent and peer in self._last_notes):
                return True
            if self.is_dead(peer):
                return True
        return self.alarm

    def ranks_ahead(self) -> set[int]:
        """The peers that have asked about a collective that this rank lacks."""
        begun = last.number if (last := self._entry(None, 0)) else 0
        with self._lock:
            return {peer for peer, note in self._progress.items() if note.begun[0] > begun}

    def ranks_gone(self) -> set[int]:
        """The peers that have left or died."""
        with self._lock:
            return {*filter(self.is_dead, self._peers), *self._last_notes}

    def is_dead(self, peer: int) -> bool:
        """Whether `peer` is known to have ended without a last note."""
        if peer in self._last_notes:
            return False
        members = self._group.members
        # A forked child holds its dead parent's sockets open, so ask the kernel where we can.
        is_near = members[peer].machine == members[self._group.rank].machine
        if not (self._link.is_broken(peer) or (is_near and not is_running(members[peer].pid))):
            return False
        self._collect()  # it may have left a note just now
        return peer not in self._last_notes

    def fail(self, entry: Entry, cause: CommError | None) -> CommError:
        """Leave because a call cannot finish, and give the error that explains why.

        `cause` is None if this rank has only learnt that of the others.
        """
        if cause is None and not self.alarm:  # this rank is the first to know, and tells why
            cause = self._blame(entry, None)
        self.leave("failed", cause)
        return self._blame(entry, cause) or CommError(f"{entry} cannot finish: a rank has failed")

    def leave(self, state: State, cause: CommError | None = None) -> None:
        """Tell every peer. Unless this rank was interrupted or one is dead, await their answers.

        An answer also shows that the peer has all that this rank sent before.
        """
        self._stopping.set()
        self._listener.join()
        self.state, self._failure = state, Failure.of(cause) if cause else None
        self._find_dead()
        with self._lock:
            for peer in self._peers:
                self._send(peer, "last")
        for _ in Deadline(ANSWER_SECONDS).polls() if state != "interrupted" else ():
            self._find_dead()
            if self._dead or self.has_heard_all:
                break

    def _blame(self, entry: Entry, cause: CommError | None) -> CommError | None:
        self._find_dead()
        statuses = {peer: self._status(peer, entry) for peer in self._peers}
        return blame(self._group, str(entry), statuses, cause)

    def _status(self, peer: int, entry: Entry) -> Status:
        if known := self._differing.get((entry.queue, entry.number, peer)):
            return known
        needed = entry.queue is None or entry.queue[1] == peer
        if peer in self._dead:
            return Status("dead")
        note = self._last_notes.get(peer)
        state = note.state if note else "silent"
        note = note or self._progress.get(peer)
        if note is None:
            return Status(state, needed)
        side = 0 if entry.queue is None else 1 if entry.queue[0] == "recv" else 2
        is_level = needed and note.begun[side] == entry.number
        return Status(
            state,
            absent=needed and (state == "silent" or note.begun[side] < entry.number),
            last_call=note.last_call,
            call=note.texts[side] if is_level else "",
            differs=is_level and note.digests[side] != entry.call.digest,
            failure=Failure(*note.failure) if note.failure else None,
        )

    def _find_dead(self) -> None:
        self._collect()
        self._dead.update(filter(self.is_dead, self._peers))

    def _listen(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            self._collect()

    def _collect(self) -> None:
        with self._lock:
            for peer, text in self._link.new_notes():
                note = Note(*json.loads(text))
                if note.purpose == "last":
                    self._last_notes[peer] = note
                    self._dead.update(note.dead)
                    self.alarm |= note.state not in ("open", "closed")
                    self._send(peer, "last")
                    continue
                self._progress[peer] = note
                if note.purpose == "question":
                    self._send(peer, "answer")
                else:
                    self._asked.discard(peer)

    def _send(self, peer: int, purpose: Purpose) -> None:
        if peer in self._told:
            return
        if purpose == "last":
            self._told.add(peer)
        asked = self._progress[peer].begun if purpose == "answer" else [0, 0, 0]
        entries = [
            self._entry(None, asked[0]),
            self._entry(("send", peer), asked[2]),
            self._entry(("recv", peer), asked[1]),
        ]
        failure = self._failure
        note = Note(
            purpose,
            self.state,
            [failure.kind, _plain(failure.message)] if failure else None,
            _plain(str(self._last or "nothing")),
            sorted(self._dead)[:64],
            [entry.number if entry else 0 for entry in entries],
            [_plain(str(entry)) for entry in entries],
            [entry.call.digest if entry else 0 for entry in entries],
        )
        self._link.send_note(peer, json.dumps(note).encode().ljust(NOTE_BYTES))

    def _entry(self, queue: QueueKey, number: int) -> Entry | None:
        """The call of that number if it is remembered; else the latest."""
        begun = tuple(self._begun.get(queue, ()))  # in one step, since a caller may be adding
        return next((each for each in begun if each.number == number), begun[-1] if begun else None)


def _plain(text: str) -> str:
    """Short, and without the characters that JSON would write as six."""
    return re.sub(r"[^\n -~]", "?", text[:_TEXT_LIMIT])
