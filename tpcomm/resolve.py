"""Turns what a caller passes as `comm=` into a communicator."""

from tpcomm import registry
from tpcomm.bootstrap.torch_groups import TorchGroup, mesh_device_type, process_group_of
from tpcomm.communicator import Communicator
from tpcomm.errors import CommError
from tpcomm.startup import communicator_of_group
from tpcomm.torch_private import run_while_compiling

CommLike = Communicator | TorchGroup | None


def resolve(comm: CommLike = None) -> Communicator:
    """The communicator that `comm` stands for: the default one for None.

    The first use of a process group or a device mesh is collective over its ranks.
    """
    if comm is None:
        if registry.default is None:
            raise CommError("no communicator is open: call tpcomm.init() first, or pass comm=")
        return registry.default
    if isinstance(comm, Communicator):
        return comm
    name = process_group_of(comm).group_name
    return registry.from_handle(_handle_of_group(name, mesh_device_type(comm)))


@run_while_compiling
def _handle_of_group(name: str, device_type: str | None) -> int:
    return communicator_of_group(name, device_type).handle
