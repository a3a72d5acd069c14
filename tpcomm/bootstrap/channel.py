"""The control channel: a connection to a torch store, and the store's server where we run it."""

import contextlib
import errno
import os
import select
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import DistError, Store, TCPStore

from tpcomm.bootstrap import name_lookups
from tpcomm.bootstrap.addresses import ANY, LOOPBACK
from tpcomm.errors import CommError

_CONNECT_SECONDS = 2.0
_PARTING_SECONDS = 0.1


@dataclass
class _Server:
    store: TCPStore | None  # the only reference, so that clearing it stops the server
    listener: socket.socket
    address: str
    port: int
    users: int = 0


_servers: dict[int, _Server] = {}  # by port: communicators open at once may share an address
_lock = threading.Lock()


class Channel:
    """A connection to a store. It counts its users, and closes with the last."""

    def __init__(self, store: Store, host: str | None = None, *, ours: bool = False) -> None:
        self._store: Store | None = store
        self.host = host  # where the store runs, if known
        self.ours = ours  # a rank serves it, so it ends when that rank closes
        self.port = 0
        self._server: _Server | None = None
        self._sentinel: socket.socket | None = None  # readable only once the server has gone
        self._users = 1

    @classmethod
    def serve(cls, address: str, port: int = 0) -> "Channel":
        """Start a store at `address`, on any free port for 0."""
        with _lock:
            server = _servers.get(port) or _listen(address, port)
            _servers[server.port] = server
            server.users += 1
        # A client of its own, because transports may hold on to it after the server should end.
        channel = cls(client(server.address, server.port), server.address, ours=True)
        channel.port, channel._server = server.port, server
        return channel

    @classmethod
    def connect(cls, host: str, port: int, *, ours: bool = True) -> "Channel":
        """One attempt; OSError if nothing listens. TCPStore's own retries pause for seconds."""
        sentinel = socket.create_connection((host, port), _CONNECT_SECONDS)
        try:
            if sentinel.getsockname() == sentinel.getpeername():  # the kernel picked that port
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            address = sentinel.getpeername()[0]
            channel = cls(client(address, port), address, ours=ours)
        except (OSError, DistError) as error:
            sentinel.close()
            raise ConnectionError(str(error).splitlines()[0]) from None
        channel.port, channel._sentinel = port, sentinel
        return channel

    @property
    def store(self) -> Store:
        """Raises DistError once the server has gone, and spares stderr torch's C++ backtrace."""
        if self._store is None or self._ended(0):
            raise DistError("the control channel is closed")
        return self._store

    def _ended(self, seconds: float) -> bool:
        if self._sentinel is None:
            return False
        poller = select.poll()
        poller.register(self._sentinel, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def share(self) -> "Channel":
        with _lock:
            self._users += 1
        return self

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            self._store = None
            if self._server is not None:
                _leave(self._server)
        if self._sentinel is not None:
            if self.ours:  # so that a next init on this address seldom meets a dying server
                self._ended(_PARTING_SECONDS)
            self._sentinel.close()
            self._sentinel = None


def client(address: str, port: int) -> TCPStore:
    name_lookups.disable()
    store = TCPStore(address, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
    store.set_timeout(timedelta(seconds=300))
    return store


def _listen(address: str, port: int) -> _Server:
    both = address == ANY and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    try:
        listener = socket.create_server(
            ("" if both else address, port), family=family, dualstack_ipv6=both, backlog=4096
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommError(
                f"port {port} on {socket.gethostname()} is taken, by another program or by a "
                "second process that claims rank 0; choose another, in the rendezvous or in "
                "MASTER_PORT"
            ) from None
        raise CommError(
            f"rank 0 on {socket.gethostname()} cannot listen at {address}, port {port}: "
            f"{os.strerror(error.errno or 0)}; the rendezvous must name rank 0's host"
        ) from None
    address, port = LOOPBACK if address == ANY else address, listener.getsockname()[1]
    return _Server(store_on(listener), listener, address, port)


def store_on(listener: socket.socket) -> TCPStore:
    """A store's server, which runs until the object is dropped."""
    name_lookups.disable()
    address, port = listener.getsockname()[:2]
    return TCPStore(
        LOOPBACK if address in (ANY, "::") else address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.dup().detach(),
    )


def _leave(server: _Server) -> None:
    server.users -= 1
    if server.users == 0:
        del _servers[server.port]
        with contextlib.suppress(OSError):  # frees the port even if a forked child holds a copy
            server.listener.shutdown(socket.SHUT_RDWR)
        server.store = None
        server.listener.close()


def _disown_servers() -> None:
    """A forked child has no server thread; it must neither use nor stop its parent's."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_servers.values())
    _servers.clear()


_inherited: list[_Server] = []
os.register_at_fork(after_in_child=_disown_servers)
