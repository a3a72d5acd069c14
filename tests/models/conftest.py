import pytest
from transformers import CONFIG_MAPPING

# Families that the newest transformers for Python 3.10 lacks.
RECENT = {"internlm3", "param2moe", "sarvam_moe"}


def pytest_runtest_setup(item):
    for value in item.callspec.params.values() if hasattr(item, "callspec") else ():
        if isinstance(value, str) and value in RECENT and value not in CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {value}")
