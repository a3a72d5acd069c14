import os
import signal

import pytest
import torch
from hypothesis import settings

from tests.ranks import Ranks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

# A shell's `&` has SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)  # its threads spin, and the ranks and other workers need the cores


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Cases on mpi need mpirun, those on two hosts root, and those on the CUDA shim its build."""
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        words = {value for value in values if isinstance(value, str)}
        if words & {"mpi", "peer"} or item.path.parent.name == "hosts":
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report
