"""Turns what a caller passes as `comm=` into a communicator."""

from tpcomm import registry
from tpcomm.communicator import Communicator
from tpcomm.errors import CommError


def resolve(comm: Communicator | None = None) -> Communicator:
    """`comm`, or the default communicator for None."""
    comm = comm or registry.default
    if comm is None:
        raise CommError("no communicator is open: call tpcomm.init() first, or pass comm=")
    return comm
