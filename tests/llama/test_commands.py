"""`tpcomm bench llama`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from tests.launch.command import Command
from tests.llama.tiny import CONFIG, random_weights, write_checkpoint
from tpcomm.bench import llama, llama_engines, machine
from tpcomm.cli import app
from tpcomm.errors import CommError
from tpcomm.llama import Llama

CPU = ("--device", "cpu")


def on_two_ranks(folder, *arguments):
    return Command(folder, *arguments, "-n", 2, *CPU).finish(limit=280)


def here(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), *CPU])


def test_bench_times_every_peer(tmp_path):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 54}
    sizes["vocab_size"] = 260
    folder, saved = write_checkpoint(tmp_path / "model", **sizes), tmp_path / "report.json"
    cases = "--context", 40, "--prompt-length", 30, "--batch", 2
    quickly = "--seconds", 0.001, "--rounds", 1
    options = "--model", folder, *cases, *quickly, "--json", saved
    done = on_two_ranks(tmp_path, "bench", "llama", *options)
    assert done.status == 0, done.err
    report = json.loads(saved.read_text())
    assert report["skipped"] == {}
    assert [(row["case"], row["contender"]) for row in report["rows"]] == [
        (case, contender)
        for case in ("decode after 40, batch 2", "prefill 30, batch 2")
        for contender in (
            "tpcomm",
            "tpcomm over torch gloo",
            "parallelize",
            "transformers",
            "transformers-tp",
        )
    ]

    decode, prefill = report["rows"][::5]
    weights = random_weights(CONFIG | sizes)
    del weights["model.embed_tokens.weight"]
    read = sum(each.nbytes for each in weights.values()) + 2 * 40 * (2 * 2 * 2 * 8) * 4
    metrics, seconds = decode["metrics"], decode["timing"]["median_s"]
    assert metrics["streamed_gb_per_s"] == pytest.approx(read / seconds / 1e9)
    share = metrics["streamed_gb_per_s"] / report["limits"]["read_gb_per_s"]
    assert metrics["of_limit_percent"] == pytest.approx(100 * share)
    assert prefill["metrics"]["tokens_per_s"] == pytest.approx(60 / prefill["timing"]["median_s"])
    assert 50 < metrics["peak_mib"] < 5000


def test_bench_says_why_a_peer_is_left_out_and_times_no_wrong_result(ranks, tiny, tmp_path):
    other = write_checkpoint(tmp_path, seed=1)

    def body(comm):
        model, cases = Llama.from_pretrained(tiny), [llama.Case(False, 1, 5)]

        def run(folder):
            return llama.run(model, "tiny", folder, cases, llama.BASELINES[2:], 1e-3, 1, cases)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(machine, "_PROBE_BYTES", 0)
            reports = run(other), run(None)
            patch.setattr(llama_engines.Own, "logits", lambda *_: torch.ones(1, 2, 259))
            with pytest.raises(CommError, match="tpcomm was not timed"):
                llama.run(model, "tiny", None, cases, [], 1e-3, 1, cases)
        return reports

    wrong, random = ranks.run(1, body)[0]
    assert [row.contender for row in wrong.rows] == ["tpcomm"]
    assert wrong.skipped == {
        "transformers": "its result is wrong",
        "transformers-tp": "it needs at least 2 ranks",
    }
    assert [row.contender for row in random.rows] == ["tpcomm", "transformers"]
    assert "needs a checkpoint" in random.skipped["transformers-tp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--peer", "vllm"], "'vllm' is not one of"),
        (["--shape", "9b"], "'9b' is not one of"),
        (["--shape", "8b", "--revision", "main"], "takes the place"),
        (["--shape", "70b", "--context", 2**17], "does not fit the model's context"),
    ],
)
def test_bad_options_to_bench_are_refused(options, message):
    result = here("bench", "llama", *options)
    assert result.exit_code in (1, 2) and message in result.stderr
