"""A short soak. Its time limits need an idle machine, so only the full command judges them."""

import pytest
import torch

from tests.soak import calls, cycles, kills, upsets, waits
from tests.soak.cases import Cases

pytestmark = pytest.mark.slow


def assert_passed(findings):
    assert [each for each in findings if each.failed and not each.timed] == []
    assert all(each.value > 0 for each in findings if each.limit is None)


@pytest.mark.parametrize(("part", "scale"), [(kills, 0.04), (cycles, 0.03), (waits, 0.1)])
def test_a_short_soak_of_shared_memory(part, scale):
    assert_passed(part.run(seed=0, scale=scale))


@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi"])
def test_a_short_soak_of_calls_and_upsets(backend):
    assert_passed(calls.run(0, 0.003 if backend == "shm" else 0.03, backend))
    assert_passed(upsets.run(0, 0.1, backend))


def test_every_kind_of_case_notices_wrong_input_from_a_peer(ranks):
    def body(comm):
        source, kinds, noticed = Cases(comm, seed=1, max_bytes=2**13), set(), set()
        for _ in range(150):
            case = source.draw()
            kinds.add(kind := case.name.split()[0])
            try:
                case._replace(
                    before=torch.ones_like(case.before) if comm.rank else case.before
                ).run()
            except AssertionError as error:
                noticed |= {kind} if "wrong result" in str(error) else set()
        return kinds, noticed

    kinds, noticed = ranks.run(2, body)[0]
    assert noticed == kinds
    assert len(kinds) == 10
