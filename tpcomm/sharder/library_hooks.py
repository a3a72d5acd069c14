"""A hook into peft, to see what it does with a model once it is sharded."""

import functools
import sys

from torch import nn

from tpcomm.nn.guard.enabled import guard_is_wanted
from tpcomm.nn.layout import recorded_layouts
from tpcomm.sharder.libraries import is_instance


def _notice_peft(owner: nn.Module, name: str, model: nn.Module | None) -> None:
    """peft has no hook for a new kind of model, but torch shows the moment that it takes one."""
    is_tuner = name == "model" and is_instance(owner, "peft.tuners.tuners_utils", "BaseTuner")
    is_wrapper = name == "base_model" and is_instance(owner, "peft.peft_model", "PeftModel")
    if (
        (is_tuner or is_wrapper)
        and model is not None
        and any(map(recorded_layouts, model.modules()))
    ):
        from tpcomm.sharder.peft import wrap_owner

        wrap_owner(owner, model)


@functools.cache
def _watch_for_peft() -> None:
    nn.modules.module.register_module_module_registration_hook(_notice_peft)


def watch_libraries() -> None:
    """Install the hook, unless that has been done."""
    if guard_is_wanted() or "peft" in sys.modules:
        _watch_for_peft()
