"""`tpcomm doctor`, on a healthy host and with a fault planted in one rank's transport."""

import json
import os
import signal
import socket
import time

import pytest
import torch

import tpcomm
from tests.launch.command import Command, wait_until
from tests.ranks import free_port
from tpcomm.transports.backends import BACKENDS
from tpcomm.transports.network.gloo import GlooTransport

HOST = socket.gethostname()


def start(folder, *options, **settings):
    return Command(folder, "doctor", "--device", "cpu", *options, **settings)


def report_of(command):
    """The report, and its backends by name. The exit status must agree with it."""
    result = command.finish()
    report = json.loads(result.out)
    assert result.status == (0 if report["ok"] else 1), result.err
    return report, {each["name"]: each for each in report["backends"]}


def on_gloo_rank_1(fault):
    """Calls `fault(dst)` after each of that rank's all-reduces."""

    def prepare():
        usual = GlooTransport.all_reduce

        def all_reduce(self, src, dst, op):
            usual(self, src, dst, op)
            if self.rank == 1:
                fault(dst)

        GlooTransport.all_reduce = all_reduce
        GlooTransport.sum_in_one_round = lambda self, plan, x, out: all_reduce(self, x, out, "sum")

    return prepare


def test_two_healthy_ranks(tmp_path):
    report, backends = report_of(start(tmp_path, "-n", 2, "--json"))
    assert (report["format"], report["version"]) == ("tpcomm-doctor", 1)
    assert (report["ok"], report["failure"]) == (True, None)
    assert (report["launcher"], report["size"]) == ("tpcomm -n", 2)
    for rank, facts in enumerate(report["ranks"]):
        assert (facts["rank"], facts["host"], facts["interfaces"]["lo"]) == (
            rank,
            HOST,
            "127.0.0.1",
        )
        assert facts["versions"]["torch"] == torch.__version__
        assert facts["build"] == tpcomm.build_info()
    assert list(backends) == list(BACKENDS)
    for name, transport in ("auto", "shm"), ("shm", "shm"), ("gloo", "gloo"):
        assert (backends[name]["status"], backends[name]["transport"]) == ("right", transport)
        assert min(backends[name]["latency_us"], backends[name]["bandwidth_gb_per_s"]) > 0
    assert {backends[name]["status"] for name in ("nccl", "peer", "mpi")} == {"skipped"}


def test_the_text_of_one_rank_shows_settings_as_they_are(tmp_path):
    result = start(tmp_path, env={"NCCL_ALGO": "[bold]ring:smile:"}).finish()
    assert result.status == 0
    for phrase in torch.__version__, f"Host {HOST}", "NCCL_ALGO=[bold]ring:smile:", "add -n 2":
        assert phrase in result.out
    assert result.out.endswith("The auto backend works here.\n")


def test_a_wrong_result_of_another_backend_is_shown_but_is_no_failure(tmp_path):
    prepare = on_gloo_rank_1(lambda dst: dst[5:7].add_(1))
    report, backends = report_of(start(tmp_path, "-n", 2, "--json", prepare=prepare))
    assert (report["ok"], backends["gloo"]["status"]) == (True, "wrong")
    failure = backends["gloo"]["failure"]
    assert (failure["stage"], failure["ranks"]) == ("first collective", [1])
    assert failure["message"].startswith("all_reduce gave 2 wrong values")


def test_a_crash_of_the_chosen_backend_is_explained_once(tmp_path):
    prepare = on_gloo_rank_1(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    result = start(tmp_path, "-n", 2, "--backend", "gloo", prepare=prepare).finish()
    assert result.status == 1
    assert result.out.count(f"gloo failed at first collective, on rank 1 ({HOST})") == 1
    assert "crashed: Killed\n  Try: TPCOMM_SOCKET_IFNAME" in result.out


def test_a_backend_that_hangs_is_killed_and_the_others_are_still_tried(tmp_path):
    prepare = on_gloo_rank_1(lambda _: os.kill(os.getpid(), signal.SIGSTOP))
    options = "-n", 2, "--json", "--backend", "gloo", "--timeout", 3
    report, backends = report_of(start(tmp_path, *options, prepare=prepare))
    failure = backends["gloo"]["failure"]
    assert (report["ok"], failure["stage"], failure["ranks"]) == (False, "first collective", [1])
    assert "so it was killed" in failure["message"]
    assert backends["shm"]["status"] == "right"


def test_a_rank_that_is_lost_after_the_meeting_is_named(tmp_path):
    def kill_the_examination(_):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1000)

    options = "-n", 2, "--json", "--backend", "gloo"
    result = start(tmp_path, *options, prepare=on_gloo_rank_1(kill_the_examination)).finish()
    failures = {each["rank"]: each["failure"] for each in map(json.loads, result.out.splitlines())}
    assert (result.status, failures[0]["stage"]) == (1, "control")
    assert f"rank 1 ({HOST}) died or exited" in failures[0]["message"]


def test_a_chosen_backend_is_tried_even_where_it_cannot_run(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    _, backends = report_of(Command(tmp_path, "doctor", "--json", "--backend", "peer", env=env))
    assert backends["peer"]["status"] == "failed"
    assert "needs a GPU" in backends["peer"]["failure"]["message"]
    assert "a CUDA build of torch" in backends["peer"]["failure"]["try"]


@pytest.mark.parametrize(
    ("rank", "message"), [("0", "rank 1 of 2 did not arrive"), ("1", "did not find rank 0")]
)
def test_a_rank_that_is_alone_reports_for_itself(tmp_path, rank, message):
    options = "--json", "--timeout", 0.2, "--rendezvous", f"tcp://127.0.0.1:{free_port()}"
    report, _ = report_of(start(tmp_path, *options, env={"RANK": rank, "WORLD_SIZE": "2"}))
    assert (report["ok"], report["failure"]["stage"]) == (False, "rendezvous")
    assert message in report["failure"]["message"]
    assert report["ranks"][0]["host"] == HOST


def test_ctrl_c_during_a_trial_leaves_no_process(tmp_path):
    def hang(_):
        (tmp_path / "hanging").touch()
        time.sleep(1000)

    command = start(tmp_path, "-n", 2, "--backend", "gloo", prepare=on_gloo_rank_1(hang))
    wait_until((tmp_path / "hanging").exists)
    os.kill(command.pid, signal.SIGINT)
    result = command.finish()
    assert (result.status, result.err) == (130, "")
