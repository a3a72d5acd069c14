import json
import sys
from pathlib import Path

from tests.launch.command import run_program


def test_programs_that_never_destroy_their_group_end_at_once(tmp_path):
    program = Path(__file__).with_name("endings.py")
    done = run_program(tmp_path / "output", sys.executable, program, tmp_path)
    assert json.loads(done.out) == {
        "with_calls_in_flight": [0, 0],
        "by_an_exception": [1, 0],
        "after_a_child_has_exited": [0, 0],
    }
