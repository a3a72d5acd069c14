"""The C++ core under the sanitizers, and built for aarch64 under qemu, with threads for ranks.

ThreadSanitizer checks the orderings that C++ promises, and so what a weakly ordered processor may
do. qemu keeps its host's ordering: that build shows the portable kernels and the system calls.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SOURCES = Path(__file__).parent
CROSS_COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
BUILDS = {
    "thread": ["-DSANITIZE=thread"],
    "address": ["-DSANITIZE=address,undefined"],
    "aarch64": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}",
    ],
}
SCENARIOS = "collectives reductions messages fused wrap-around mismatches departures stalls kernels"


class Harness:
    def __init__(self, name):
        folder = SOURCES.parents[1] / "build" / "native" / name
        jobs = str(len(os.sched_getaffinity(0)))
        for command in (
            ["cmake", "-GNinja", "-S", SOURCES, "-B", folder, "-DTPCOMM_WERROR=ON", *BUILDS[name]],
            ["cmake", "--build", folder, "-j", jobs],
        ):
            step = subprocess.run(command, capture_output=True, text=True)
            assert step.returncode == 0, step.stdout + step.stderr
        self._command = [*(EMULATOR if name == "aarch64" else []), folder / "native"]

    def run(self, *arguments):
        env = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1", "OMP_WAIT_POLICY": "passive"}
        return subprocess.run(
            [*self._command, *arguments], env=env, capture_output=True, text=True, timeout=200
        )


@pytest.fixture(scope="module")
def harness(request):
    if request.param == "aarch64" and not all(map(shutil.which, [CROSS_COMPILER, EMULATOR[0]])):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    return Harness(request.param)


@pytest.mark.parametrize("scenario", SCENARIOS.split())
@pytest.mark.parametrize("harness", BUILDS, indirect=True)
def test_scenario(harness, scenario):
    result = harness.run(scenario)
    assert (result.returncode, result.stdout) == (0, f"{scenario} passed\n"), result.stderr


@pytest.mark.parametrize(
    ("scenario", "defect", "report"),
    [
        ("collectives", "weak-release", "ThreadSanitizer: data race"),
        ("collectives", "weak-acquire", "ThreadSanitizer: data race"),
        ("messages", "weak-release", "ThreadSanitizer: data race"),
        ("wrap-around", "no-wake", "a sleeping rank was not woken"),
    ],
)
@pytest.mark.parametrize("harness", ["thread"], indirect=True)
def test_a_defect_in_the_protocol_is_reported(harness, scenario, defect, report):
    result = harness.run(scenario, defect)
    assert result.returncode != 0
    assert report in result.stderr
