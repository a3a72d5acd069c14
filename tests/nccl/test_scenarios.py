"""Runs each scenario of scenarios.cpp under ThreadSanitizer."""

import re
import subprocess
from pathlib import Path

import pytest

from tests import compiler
from tests.nccl import host_library

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
SCENARIOS = re.findall(r"^ +SCENARIO\((\w+)\),$", (HERE / "scenarios.cpp").read_text(), re.M)


@pytest.fixture(scope="module")
def program():
    sources = [HERE / "wrapper.cpp", HERE / "scenarios.cpp", *host_library.SOURCES]
    flags = ["-fsanitize=thread", "-g1", "-rdynamic"]
    return compiler.built("nccl_scenarios", {source: [] for source in sources}, flags)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(program, scenario):
    result = subprocess.run([program, scenario], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
