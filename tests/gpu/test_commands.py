"""The commands on a machine with GPUs."""

import json

import pytest
import torch

from tests.launch.command import Command
from tests.llama.tiny import write_checkpoint

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


def succeeded(folder, *words, **variables):
    done = Command(folder, *words, env={"NCCL_SOCKET_IFNAME": "lo", **variables}).finish()
    assert done.status == 0, done.err
    return done


def test_generate_streams_the_cpus_text(tiny, tmp_path):
    words = "generate", "-n", 2, "--model", tiny, "--prompt", "hi", "--max-new-tokens", 6
    expected = succeeded(tmp_path, *words, "--device", "cpu").out
    if torch.cuda.device_count() > 1:
        done = succeeded(tmp_path, *words, "--device", "cuda")
        assert done.out == expected and "(nccl, cuda)" in done.err and "tpcomm: " not in done.err
    done = succeeded(tmp_path, *words, CUDA_VISIBLE_DEVICES="0")  # as `make demo` on one GPU
    assert done.out == expected and "(gloo, cuda)" in done.err
    assert done.err.count("using gloo, which is slower") == 1


def test_bench_llama_can_stay_on_the_cpu(tiny, tmp_path):
    words = "bench", "llama", "-n", 2, "--model", tiny, "--device", "cpu", "--context", 4
    brief = "--seconds", 0.01, "--rounds", 1, "--json", tmp_path / "report.json"
    succeeded(tmp_path, *words, *brief)
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    contenders = {row["contender"] for row in rows}
    assert {"tpcomm", "tpcomm over torch gloo", "transformers"} <= contenders


def test_bench_train_charges_no_contender_for_cublas(tiny, tmp_path):
    words = "bench", "train", "--model", tiny, "--device", "cuda", "--seq-len", 8, "--batch-size", 1
    succeeded(tmp_path, *words, "--seconds", 0.01, "--json", tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    ours, theirs = (row["metrics"]["rank_peak_mib"] for row in rows)
    assert abs(ours - theirs) < 4  # the model is under 1 MiB, and a workspace at least 8
