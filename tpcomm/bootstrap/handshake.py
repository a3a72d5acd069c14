"""Turns ranks that share a store into a group, or tells them all why they are not one.

Rank 0 opens a session under a new token. Each other rank adds its hello to that session, and rank
0 answers all with one verdict. Tokens keep apart the sessions that follow each other on one store
or address, so no rank needs to count them.
"""

import json
import os
import secrets
import socket
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.distributed import DistError

from tpcomm.bootstrap import addresses, host, processes
from tpcomm.bootstrap.channel import Channel
from tpcomm.bootstrap.deadline import Deadline, bounded
from tpcomm.bootstrap.group import Group, Member, add_record, name_ranks, read_records
from tpcomm.bootstrap.rendezvous import Rendezvous
from tpcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

Hello = dict[str, Any]

_LINGER_SECONDS = 2.0  # for which rank 0 keeps a refusal on show for ranks that are late
_STORE_VALUE_BYTES = 8 << 20  # the most that a TCPStore takes under one key
_finished: deque[str] = deque(maxlen=64)  # tokens of the sessions that this process has been in


@dataclass(frozen=True)
class Claim:
    """Who a process says it is."""

    rank: int
    size: int
    job_id: str
    terms: Mapping[str, Any]  # what all ranks must agree on, by the name to show


def handshake(rendezvous: Rendezvous, claim: Claim, timeout: float) -> Group:
    role = _FirstRank if claim.rank == 0 else _OtherRank
    participant = role(rendezvous, claim, Deadline(timeout))
    stuck = (
        f"start-up: {rendezvous} does not answer: rank 0 is stalled or cut off, or another "
        "program has that port"
    )
    try:
        token, hellos = bounded(participant.run, participant.deadline, stuck)
    except BaseException:
        participant.disconnect()
        raise
    assert participant.channel is not None
    prefix, address = f"{rendezvous.prefix}/{token}", _own_address(hellos, claim.rank)
    return Group(participant.channel, prefix, claim.rank, _members(hellos), timeout, address)


class _Participant:
    def __init__(self, rendezvous: Rendezvous, claim: Claim, deadline: Deadline) -> None:
        self.rendezvous, self.claim, self.deadline = rendezvous, claim, deadline
        self.channel: Channel | None = None
        self.hello: Hello = {
            "rank": claim.rank,
            "terms": {"world size": claim.size, **claim.terms},
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "nonce": secrets.token_hex(8),
            "machine": host.machine_id(),
            "network": host.network_id(),
            "boot_id": host.boot_id(),
            "cpu": host.cpu_claim(),
        }
        self._chosen_address = addresses.chosen_address()
        # The verdict holds every rank's hello, each with an address that is still to be found.
        most = _STORE_VALUE_BYTES // (len(json.dumps(self.hello)) + 64)
        if claim.size > most:
            raise ValueError(
                f"the world size is {claim.size}, but start-up takes at most {most} ranks of "
                "hosts like this one"
            )

    def enter(self, channel: Channel) -> Channel:
        self.channel = channel
        toward = channel.host and addresses.address_toward(channel.host)
        self.hello["address"] = self._chosen_address or toward
        return channel

    def disconnect(self) -> None:
        channel, self.channel = self.channel, None
        if channel is not None:
            channel.release()

    def key(self, *parts: str) -> str:
        return "/".join((self.rendezvous.prefix, *parts))

    def not_arrived(self, hellos: list[Hello]) -> CommTimeoutError:
        """Names the ranks that have sent no hello, or else rank 0, which has given no verdict."""
        missing = sorted(set(range(1, self.claim.size)) - {hello["rank"] for hello in hellos})
        return CommTimeoutError(
            f"start-up: {name_ranks([f'rank {rank}' for rank in missing or [0]])} of "
            f"{self.claim.size} did not arrive at {self.rendezvous} in {self.deadline.seconds:g} s"
        )

    def session_key(self, channel: Channel) -> str:
        """A store that we do not serve may have other jobs on it, or their remains."""
        return self.key("session") if channel.ours else self.key("session", self.claim.job_id)


class _FirstRank(_Participant):
    def run(self) -> tuple[str, list[Hello]]:
        try:
            while True:
                channel, token = self.enter(self.rendezvous.open()), secrets.token_hex(8)
                session = {"token": token, "job": self.claim.job_id}
                channel.store.set(self.session_key(channel), json.dumps(session))
                if hellos := self._decide(channel, token):
                    return token, hellos
                self.disconnect()
        except (DistError, ConnectionError) as error:
            raise PeerLostError(f"start-up: lost the store at {self.rendezvous}: {error}") from None
        finally:
            self.rendezvous.leave()

    def _decide(self, channel: Channel, token: str) -> list[Hello] | None:
        """None if the rendezvous must be opened anew."""
        try:
            hellos = self._gather(channel, token)
        except CommError as error:
            refusal = {"error": type(error).__name__, "message": str(error)}
            channel.store.set(self.key(token, "verdict"), json.dumps(refusal))
            count = channel.store.add(self.key(token, "count"), 0)
            expected = max(count, self.claim.size - 1) if self.deadline.left > 0 else count
            for _ in self.deadline.polls(_LINGER_SECONDS):
                if len(read_records(channel.store, self.key(token, "refused"))) >= expected:
                    break
            if not channel.ours:
                channel.store.set(self.session_key(channel), "null")
            raise
        if hellos is not None:
            channel.store.set(self.key(token, "verdict"), json.dumps({"hellos": hellos}))
        return hellos

    def _gather(self, channel: Channel, token: str) -> list[Hello] | None:
        hellos = [self.hello]
        for _ in self.deadline.polls():
            if channel.store.add(self.key(token, "count"), 0) >= len(hellos):
                hellos = [self.hello, *read_records(channel.store, self.key(token, "hellos"))]
                _check_agreement(hellos)
            if len(hellos) == self.claim.size:
                return sorted(hellos, key=lambda hello: hello["rank"])
            if self.rendezvous.must_reopen():
                return None
        raise self.not_arrived(hellos)


class _OtherRank(_Participant):
    def run(self) -> tuple[str, list[Hello]]:
        self.obstacle = "it has opened no session"
        for _ in self.deadline.polls():
            try:
                if result := self._join(self.enter(self.rendezvous.connect())):
                    return result
                break
            except PermissionError:
                raise
            except (OSError, DistError) as error:  # not there yet, or the last job's is closing
                self.obstacle = str(error).splitlines()[0]
                self.disconnect()
        raise CommTimeoutError(
            f"start-up: rank {self.claim.rank} ({self.hello['host']}) did not find rank 0 at "
            f"{self.rendezvous} in {self.deadline.seconds:g} s: {self.obstacle}"
        )

    def _join(self, channel: Channel) -> tuple[str, list[Hello]] | None:
        greeted = None
        self.obstacle = "it has not called tpcomm.init"
        for _ in self.deadline.polls():
            (session,) = read_records(channel.store, self.session_key(channel)) or [None]
            if session is not None and session["token"] not in (greeted, *_finished):
                if session["job"] != self.claim.job_id:
                    raise MismatchError(
                        f"start-up: rank {self.claim.rank} of job {self.claim.job_id!r} was "
                        f"turned away: {self.rendezvous} belongs to job {session['job']!r}"
                    )
                greeted = session["token"]
                add_record(channel.store, self.key(greeted, "hellos"), self.hello)
                channel.store.add(self.key(greeted, "count"), 1)
            if (
                greeted
                and greeted not in _finished
                and (hellos := self._read_verdict(channel, greeted))
            ):
                return greeted, hellos
        if greeted and greeted not in _finished:
            hellos = read_records(channel.store, self.key(greeted, "hellos"))
            raise self.not_arrived(hellos)
        return None

    def _read_verdict(self, channel: Channel, token: str) -> list[Hello] | None:
        """The ranks, once there is a verdict that admits this one."""
        for verdict in read_records(channel.store, self.key(token, "verdict")):
            _finished.append(token)
            if "error" in verdict:
                add_record(channel.store, self.key(token, "refused"), self.claim.rank)
                timed_out = verdict["error"] == CommTimeoutError.__name__
                raise (CommTimeoutError if timed_out else MismatchError)(verdict["message"])
            hellos = verdict["hellos"]
            if any(hello["nonce"] == self.hello["nonce"] for hello in hellos):
                return hellos
            self.obstacle = "a job that has all its ranks is running there"
            self._check_rank_is_free(hellos)
        return None

    def _check_rank_is_free(self, hellos: list[Hello]) -> None:
        """A session that has left this process out may be an earlier one. It is taken to be the
        present one only if this rank's holder is seen to run, and this process had no rank in it.
        """
        near = {h["rank"]: h["pid"] for h in hellos if h["machine"] == self.hello["machine"]}
        holder = near.get(self.claim.rank)
        if holder and processes.is_running(holder) and os.getpid() not in near.values():
            raise _claimed_twice(hellos[self.claim.rank], self.hello)


def _claimed_twice(first: Hello, second: Hello) -> MismatchError:
    both = " and ".join(f"process {h['pid']} on {h['host']}" for h in (first, second))
    return MismatchError(f"start-up: rank {first['rank']} is claimed by both {both}")


def _check_agreement(hellos: list[Hello]) -> None:
    first = hellos[0]
    holders: dict[int, Hello] = {}
    for hello in hellos:
        for name, ours in first["terms"].items():
            if (theirs := hello["terms"].get(name)) != ours:
                raise MismatchError(
                    f"start-up: the ranks disagree on the {name}: rank 0 ({first['host']}) has "
                    f"{ours}, rank {hello['rank']} ({hello['host']}) has {theirs}"
                )
        if hello["rank"] in holders:
            raise _claimed_twice(holders[hello["rank"]], hello)
        holders[hello["rank"]] = hello


def _members(hellos: list[Hello]) -> list[Member]:
    by_boot_id = defaultdict(list)
    for hello in hellos:
        by_boot_id[hello["boot_id"]].append(hello)
    members = []
    for boot_id, neighbours in by_boot_id.items():
        shares = host.cpu_shares([hello["cpu"] for hello in neighbours])
        crowded = min(shares) < 1
        members += [
            Member(h["host"], h["machine"], h["pid"], crowded, h["rank"], boot_id, share)
            for h, share in zip(neighbours, shares, strict=True)
        ]
    return sorted(members, key=lambda member: member.job_rank)


def _own_address(hellos: list[Hello], rank: int) -> str:
    """The address by which this rank reached the store, or else would reach another host."""
    own = hellos[rank]
    remote = [hello["address"] for hello in hellos if hello["network"] != own["network"]]
    if not remote:
        return addresses.LOOPBACK
    if own["address"] and not addresses.is_loopback(own["address"]):
        return own["address"]
    target = next((ip for ip in remote if ip and not addresses.is_loopback(ip)), None)
    toward = target and addresses.address_toward(target)
    return toward or next(iter(addresses.outward_addresses()), addresses.LOOPBACK)
