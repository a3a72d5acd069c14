"""Fine-tuning the other families. test_model.py compares their logits, text and gradients."""

import pytest
import torch

from tests.finetune.runs import CHAT, SETTINGS, finetune, loaded, logged, plain_training
from tests.llama.reference import random_ids
from tests.llama.tiny import write_checkpoint


@pytest.mark.parametrize(("family", "size"), [("mistral", 1), ("qwen2", 2), ("qwen3", 3)])
def test_training_and_export_match_transformers(ranks, tmp_path, family, size):
    start, out = write_checkpoint(tmp_path / "start", model_type=family), tmp_path / "out"
    reference, settings = loaded(start), {**SETTINGS, "steps": 3}
    losses, norms = plain_training(reference, start, CHAT, settings)
    ranks.run(size, lambda comm: finetune(comm, start, out, settings=settings))
    assert logged(out) == pytest.approx(losses, abs=1e-5)
    assert logged(out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    exported, ids = loaded(out / "model"), random_ids(2, 20)
    assert type(exported) is type(reference)
    torch.testing.assert_close(exported(ids).logits, reference(ids).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_head_norms_train_in_bf16(ranks, tmp_path, lora_rank):
    start = write_checkpoint(tmp_path / "start", model_type="qwen3")

    def losses(dtype):
        settings = {**SETTINGS, "steps": 2, "dtype": dtype, "lora_rank": lora_rank}
        ranks.run(2, lambda comm: finetune(comm, start, tmp_path / dtype, settings=settings))
        return logged(tmp_path / dtype)

    assert losses("bfloat16") == pytest.approx(losses("float32"), rel=0.01)
