"""The choice of instruction set, which is made as the extension loads."""

import os
import subprocess
import sys

import pytest

from tpcomm import _C


def load_with(value):
    """In a process that loads the extension alone, and so does not wait for torch."""
    folder = os.path.dirname(_C.__file__)
    program = f"import sys; sys.path.append({folder!r}); import _C; print(_C.cpu_isa())"
    env = {**os.environ, "TPCOMM_CPU_ISA": value}
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("value", ["", "portable"])
def test_the_variable_chooses_unless_it_is_empty(value):
    assert load_with(value).stdout.strip() == (value or _C.supported_cpu_isas()[-1])


def test_an_unknown_name_is_refused():
    assert "cannot run instruction set 'mmx': choose from portable" in load_with("mmx").stderr
