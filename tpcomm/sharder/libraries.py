"""Finds other libraries' objects in a model, without importing a library that is not in use."""

import sys

from torch import nn


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class that has no instances unless its module has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def holds(model: nn.Module, module: str, name: str) -> bool:
    """Whether `model`, or one of its modules, is an instance of that class."""
    return module in sys.modules and any(is_instance(m, module, name) for m in model.modules())
