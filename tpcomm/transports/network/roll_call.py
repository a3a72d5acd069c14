"""Finds out which ranks are to blame for a failure, and what they were doing.

A rank that fails or closes sends each peer one note about itself, and a thread on each rank
answers a note with that rank's own. The notes travel on the link, not through the store, whose
host may be the rank at fault. No answer means a dead or stopped rank, or a cut link.
"""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tpcomm.bootstrap.group import Group
from tpcomm.bootstrap.processes import is_running
from tpcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from tpcomm.transports.calls import Call, Lane, digest, mismatch, title
from tpcomm.transports.network.link import NOTE_BYTES, PATIENCE, Link

ANSWER_SECONDS = 2.0  # how long a silent rank is given
_TEXT_LIMIT = 400  # five texts and the rest of a note fit in NOTE_BYTES
_ENDED = {"closed": "closed its communicator", "interrupted": "was interrupted"}
_FAILURES = {"timed out": CommTimeoutError, "saw a mismatch": MismatchError, "failed": CommError}


class Entry(NamedTuple):
    call: Call
    lane: Lane
    number: int

    def __str__(self) -> str:
        return title(*self)


class Note(NamedTuple):
    state: str  # "open", "closed", "interrupted" or a key of _FAILURES
    reason: str
    last: str  # the last call it began, in any lane
    lost: list[int]  # ranks that it knows to be dead
    # For collectives, its sends to the reader, and its receives from the reader: how many it has
    # begun, and the text and digest of the last.
    begun: list[int]
    texts: list[str]
    digests: list[str]


class RollCall:
    def __init__(self, group: Group, link: Link) -> None:
        self._group = group
        self._link = link
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        self._latest: dict[Lane, Entry] = {}
        self._last: Entry | None = None
        self._begun: Counter[Lane] = Counter()
        self.state = "open"
        self._reason = ""
        self._lost: set[int] = set()
        self._notes: dict[int, Note] = {}
        self._told: set[int] = set()
        self._lock = threading.Lock()  # for the notes
        self.alarm = False  # some peer has failed, so no later call can be trusted to end
        self._stopping = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="tpcomm notes", daemon=True)
        self._listener.start()

    def begin(self, call: Call, lane: Lane) -> Entry:
        """Number `call`. After an alarm it will not run, and the peers are not told of it."""
        entry = Entry(call, lane, self._begun[lane] + 1)
        if not self.alarm:
            self._begun[lane] = entry.number
            self._last = self._latest[lane] = entry
        return entry

    def is_hopeless(self, entry: Entry, awaited: Iterable[int]) -> bool:
        """Whether waiting any longer for the ranks in `awaited` is of no use."""
        return self.alarm or any(
            self._is_behind(peer, entry) if peer in self._notes else self._is_dead(peer)
            for peer in awaited
        )

    def fail(self, entry: Entry, cause: Exception) -> CommError:
        """Leave because `cause` ended a call, and give the error that explains it."""
        states = [state for state, kind in _FAILURES.items() if isinstance(cause, kind)]
        self._reason = str(cause)
        self.leave(states[0] if states else "failed")
        return self._verdict(entry)

    def leave(self, state: str) -> None:
        """Tell every peer. Unless this rank was interrupted or one is dead, await their answers.

        An answer also shows that the peer has all that this rank sent before.
        """
        self._stopping.set()
        self._listener.join()
        self.state = state
        self._find_dead()
        with self._lock:
            self._tell(self._peers)
        start = time.monotonic()
        while state != "interrupted" and not self._lost and len(self._notes) < len(self._peers):
            waited = time.monotonic() - start
            if waited > ANSWER_SECONDS:
                break
            time.sleep(min(0.0005 + waited / 4, PATIENCE))
            self._find_dead()

    def _verdict(self, entry: Entry) -> CommError:
        group, notes = self._group, self._notes
        head = f"{entry}, on {group.describe([group.rank])}"
        if self._lost:
            return PeerLostError(f"{head}: {group.describe(sorted(self._lost))} died or exited")

        needed = self._peers if entry.lane is None else [entry.lane[1]]
        absent = [peer for peer in needed if peer not in notes or self._is_behind(peer, entry)]
        gone = [peer for peer in absent if peer in notes and notes[peer].state == "closed"]
        gone += [peer for peer, note in notes.items() if note.state == "interrupted"]
        if gone:
            reports = [self._report(peer, _ENDED[notes[peer].state]) for peer in gone]
            return PeerLostError(f"{head}: {'; '.join(reports)}")

        side = _their_side(entry.lane)
        level = [p for p in needed if p in notes and notes[p].begun[side] == entry.number]
        if any(notes[peer].digests[side] != digest(entry.call) for peer in level):
            calls = {peer: notes[peer].texts[side] for peer in level}
            return mismatch(group, {**calls, group.rank: str(entry)})

        states = {self.state, *(note.state for note in notes.values())}
        if "timed out" in states and absent:
            reports = [self._report(peer, "has not arrived") for peer in absent]
            return CommTimeoutError(
                f"{head}: the deadline of {group.timeout:g} s passed: {'; '.join(reports)}"
            )
        state = next(state for state in _FAILURES if state in states)
        reports = [
            f"{self._report(peer, state)}: {note.reason}"
            for peer, note in sorted(notes.items())
            if note.state == state
        ]
        if state == self.state:
            reports = [self._reason, *reports] if state == "failed" else [self._reason]
        return _FAILURES[state](f"{head}: {'; '.join(reports)}")

    def _report(self, peer: int, what: str) -> str:
        who = self._group.describe([peer])
        if peer not in self._notes:
            return f"{who} {what} and does not answer: it is stopped or dead, or its link is down"
        return f"{who} {what} (its last call: {self._notes[peer].last})"

    def _is_behind(self, peer: int, entry: Entry) -> bool:
        return self._notes[peer].begun[_their_side(entry.lane)] < entry.number

    def _is_dead(self, peer: int) -> bool:
        members = self._group.members
        # A forked child holds its dead parent's sockets open, so ask the kernel where we can.
        is_near = members[peer].machine == members[self._group.rank].machine
        if not (self._link.is_broken(peer) or (is_near and not is_running(members[peer].pid))):
            return False
        self._collect()  # it may have left a note just now
        return peer not in self._notes

    def _find_dead(self) -> None:
        self._collect()
        self._lost.update([p for p in self._peers if p not in self._notes and self._is_dead(p)])

    def _listen(self) -> None:
        while not self._stopping.wait(PATIENCE):
            self._collect()

    def _collect(self) -> None:
        with self._lock:
            arrived = self._link.new_notes()
            for peer, text in arrived.items():
                note = self._notes[peer] = Note(*json.loads(text))
                self._lost.update(note.lost)
                self.alarm |= note.state not in ("open", "closed")
            self._tell(arrived)

    def _tell(self, peers: Iterable[int]) -> None:
        for peer in set(peers) - self._told:
            self._told.add(peer)
            entries = [self._latest.get(lane) for lane in (None, ("send", peer), ("recv", peer))]
            note = Note(
                self.state,
                re.sub(r"[^\n -~]", "?", self._reason[:_TEXT_LIMIT]),
                str(self._last or "none")[:_TEXT_LIMIT],
                sorted(self._lost)[:64],
                [entry.number if entry else 0 for entry in entries],
                [str(entry)[:_TEXT_LIMIT] for entry in entries],
                [digest(entry.call) if entry else "" for entry in entries],
            )
            self._link.send_note(peer, json.dumps(note).encode().ljust(NOTE_BYTES))


def _their_side(lane: Lane) -> int:
    """The place, in a peer's note, of the lane that pairs with this one."""
    return 0 if lane is None else 1 if lane[0] == "recv" else 2
