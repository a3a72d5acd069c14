"""The places where ranks meet. Each leads every rank to one store, and does nothing more."""

import json
import os
import secrets
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from torch.distributed import PrefixStore, Store, TCPStore

from tpcomm.bootstrap import addresses, host, mpi
from tpcomm.bootstrap.addresses import ANY, LOOPBACK
from tpcomm.bootstrap.channel import Channel
from tpcomm.errors import CommError

_CARD_FORMAT = "tpcomm rendezvous 1"
_CARD_BYTES = 4096
_WIDEN = b"another host is waiting\n"

Card = dict[str, Any]  # says where rank 0 serves its store


class Rendezvous(ABC):
    prefix = "tpcomm"  # of the handshake's keys

    @abstractmethod
    def open(self) -> Channel:
        """Rank 0's channel."""

    @abstractmethod
    def connect(self) -> Channel:
        """One attempt at another rank's channel; OSError if rank 0 is not there yet."""

    def must_reopen(self) -> bool:
        """Whether rank 0 has learnt that the others cannot reach what it opened."""
        return False

    def leave(self) -> None:  # noqa: B027
        """Rank 0 expects nobody else."""


class GivenStore(Rendezvous):
    def __init__(self, store: Store) -> None:
        self._store = store

    def open(self) -> Channel:
        inner = self._store
        while isinstance(inner, PrefixStore):
            inner = inner.underlying_store
        return Channel(self._store, inner.host if isinstance(inner, TCPStore) else None)

    connect = open

    def __str__(self) -> str:
        return "torch.distributed's store"


class Tcp(Rendezvous):
    def __init__(self, name: str, port: int, one_host: bool) -> None:
        self._host = LOOPBACK if one_host or name == "localhost" else name
        self._port = port

    def open(self) -> Channel:
        # A name may lead to loopback on its own host, and to a real address everywhere else.
        return Channel.serve(self._host if addresses.is_literal(self._host) else ANY, self._port)

    def connect(self) -> Channel:
        return Channel.connect(self._host, self._port)

    def __str__(self) -> str:
        return f"{self._host}, port {self._port}"


class LauncherStore(Tcp):
    """torchrun's agent serves the store, which outlives restarts of the ranks."""

    def __init__(self, url: str, prefix: str) -> None:
        super().__init__(*_host_and_port(url), one_host=False)
        self.prefix = f"tpcomm/{prefix}"

    def connect(self) -> Channel:
        return Channel.connect(self._host, self._port, ours=False)

    open = connect


class File(Rendezvous):
    """The file holds rank 0's card. Rank 0 listens on loopback until another host asks for more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._wide = False
        self._card: Card | None = None

    def open(self) -> Channel:
        if self._card is None:
            self._check_vacant()
        channel, self._card = _serve(self._wide)
        draft = self._path.with_name(f".{self._path.name}.{self._card['token']}")
        try:
            draft.write_text(json.dumps(self._card) + "\n")
            draft.replace(self._path)
        except OSError as error:
            channel.release()
            raise CommError(f"rank 0 cannot write {self._path}: {error.strerror}") from None
        return channel

    def _check_vacant(self) -> None:
        try:
            card = self._read()[0]
            if card is not None:
                _follow(card).release()
                raise CommError(
                    f"{self._path} is in use, by another job or by a second process that claims "
                    "rank 0; choose another file"
                )
        except (FileNotFoundError, ConnectionError):  # no file, or that of a killed run
            pass

    def _read(self) -> tuple[Card | None, bool]:
        """The card, unless the file is empty, and whether another host has asked for more."""
        with self._path.open("rb") as file:
            first, rest = file.readline(_CARD_BYTES), file.read(len(_WIDEN))
        if first and not first.startswith(json.dumps({"format": _CARD_FORMAT})[:-1].encode()):
            raise ValueError(f"{self._path} holds something else; give the path of a new file")
        return json.loads(first) if first.endswith(b"\n") else None, bool(rest)

    def connect(self) -> Channel:
        card, asked = self._read()
        if card is None:
            raise ConnectionError("the file is empty")
        if not card["wide"] and card["network"] != host.network_id() and not asked:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(_WIDEN)
        return _follow(card)

    def must_reopen(self) -> bool:
        was_wide = self._wide
        self._wide = was_wide or (self._path.exists() and self._read()[1])
        return self._wide and not was_wide

    def leave(self) -> None:
        if self._card is not None and self._path.exists() and self._read()[0] == self._card:
            self._path.unlink(missing_ok=True)

    def __str__(self) -> str:
        return str(self._path)


class Mpi(Rendezvous):
    """Collective. MPI carries rank 0's card, and nothing else."""

    def __init__(self, timeout: float) -> None:
        self._channel: Channel | None = None
        card = None
        networks = mpi.gather_at_root(host.network_id(), timeout)
        if networks is not None:
            self._channel, card = _serve(wide=len(set(networks)) > 1)
        self._card = mpi.broadcast(card, timeout)

    def open(self) -> Channel:
        assert self._channel is not None
        return self._channel

    def connect(self) -> Channel:
        return _follow(self._card)

    def __str__(self) -> str:
        return f"{' or '.join(self._card['addresses']) or LOOPBACK}, port {self._card['port']}"


def _serve(wide: bool) -> tuple[Channel, Card]:
    outward = addresses.outward_addresses()[:32] if wide else []
    channel, token = Channel.serve(ANY if wide else LOOPBACK), secrets.token_hex(8)
    channel.store.set(token, "")
    card = {"format": _CARD_FORMAT, "network": host.network_id(), "wide": wide}
    return channel, {**card, "addresses": outward, "port": channel.port, "token": token}


def _follow(card: Card) -> Channel:
    """The token tells the store on the card from a later one that was given its port."""
    failures = []
    for address in [LOOPBACK] if card["network"] == host.network_id() else card["addresses"]:
        try:
            channel = Channel.connect(address, card["port"])
        except OSError as error:
            failures.append(f"{address}, port {card['port']}: {error}")
            continue
        if channel.store.check([card["token"]]):
            return channel
        channel.release()
        failures.append(f"{address}, port {card['port']}: another job is there")
    raise ConnectionError("; ".join(failures) or "it has offered no address to other hosts")


def _host_and_port(url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port and parts.path in ("", "/") and not parts.query:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"rendezvous {url!r} must be tcp://host:port, with a port from 1 to 65535")


def rendezvous_at(url: str, *, one_host: bool, timeout: float) -> Rendezvous:
    if url.startswith("tcp://"):
        return Tcp(*_host_and_port(url), one_host)
    if url.startswith("file:///"):
        return File(Path(unquote(url.removeprefix("file://"))))
    if url == "mpi://":
        return Mpi(timeout)
    raise ValueError(f"rendezvous is {url!r}; use tcp://host:port, file:///path or mpi://")
