"""Support for other libraries. Each module is imported only when its library is in use."""

from torch import nn

from tpcomm.communicator import Communicator
from tpcomm.nn.convert import Planner


def find_planner(model: nn.Module, comm: Communicator) -> Planner:
    """The planner of the library that `model` comes from."""
    from tpcomm.integrations.transformers.plans import Decoder

    return Decoder(model, comm)
