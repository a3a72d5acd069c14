"""Notes the `generation_batch_size` that a GRPO or RLOO config is given.

Such a config derives one of two sizes from the other, counting every rank as a process, and forgets
which it was given. Most programs build it before they shard a model, and import TRL after tpcomm.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

GIVEN_BATCH = "_tpcomm_generation_batch_size"  # a config's attribute; None if it was given none
_CONFIGS = {"trl.trainer.grpo_config": "GRPOConfig", "trl.trainer.rloo_config": "RLOOConfig"}


def watch_configs() -> None:
    """Every config built from now on has `GIVEN_BATCH`. It does not import TRL."""
    sys.meta_path.insert(0, _ConfigFinder())
    for name in _CONFIGS.keys() & sys.modules.keys():
        _note_given_batch(sys.modules[name])


class _ConfigFinder:
    """Finds the configs' modules as Python does, and follows each one's execution."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _CONFIGS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _note_given_batch(module)

            spec.loader.exec_module = exec_module
        return spec


def _note_given_batch(module: ModuleType) -> None:
    config = getattr(module, _CONFIGS.get(module.__name__, ""), None)
    if config is None or not hasattr(config, "__post_init__"):  # `prepare` refuses such a config
        return
    derive = config.__post_init__

    def __post_init__(self: Any) -> None:
        vars(self)[GIVEN_BATCH] = vars(self).get("generation_batch_size")
        derive(self)

    config.__post_init__ = __post_init__
