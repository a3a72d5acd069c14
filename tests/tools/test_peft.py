"""peft's LoRA under `parallelize`, against the same adapters in one process."""

import pytest
import torch
from torch.testing import assert_close

import tpcomm
from tests.models.tiny import tiny_model
from tests.nn.compare import assert_same_grads
from tests.tools.jobs import IDS, llama, lm_loss
from tests.tools.test_trainers import pytestmark, with_lora  # noqa: F401

CASES = {
    "all linear": lambda: with_lora(llama()),
    "vocabulary": lambda: with_lora(
        llama(tie_word_embeddings=False), target_modules=["embed_tokens", "lm_head", "k_proj"]
    ),
    "saved head": lambda: with_lora(
        llama(tie_word_embeddings=False), modules_to_save=["lm_head", "norm"]
    ),
    "fused": lambda: with_lora(tiny_model("phi3", num_hidden_layers=1)),
    "Conv1D": lambda: with_lora(
        tiny_model("gpt2", num_hidden_layers=1), fan_in_fan_out=True
    ).eval(),
}


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_gradients_saving_and_merging(ranks, tmp_path, case, size):
    def body(comm):
        from peft import PeftModel

        whole, model = CASES[case](), tpcomm.parallelize(CASES[case]())
        losses = [lm_loss(each, IDS[:4]) for each in (model, whole)]
        torch.autograd.backward(losses)
        assert_close(*losses)
        assert_same_grads(model, whole, comm.rank, rtol=1e-4, atol=1e-5)

        model.save_pretrained(tmp_path)
        loaded = PeftModel.from_pretrained(CASES[case]().unload(), tmp_path)
        assert_close(lm_loss(loaded, IDS[:4]), losses[1])

        merged, expected = model.merge_and_unload(), whole.merge_and_unload()
        assert_close(tpcomm.full_state_dict(merged), expected.state_dict())
        assert_close(merged(IDS[:4]).logits, expected(IDS[:4]).logits, rtol=1e-4, atol=1e-4)

    ranks.run(size, body)


def test_dropout_in_adapters_keeps_the_ranks_together(ranks):
    def body(comm):
        model = tpcomm.parallelize(with_lora(llama(), lora_dropout=0.3)).train()
        return [lm_loss(model, IDS[:4]).item() for _ in range(3)]

    first, second = ranks.run(2, body, check=True)
    assert first == second and len(set(first)) == 3


def test_the_other_order_and_other_methods_are_refused(ranks):
    def body(comm):
        with pytest.raises(ValueError, match="Swap the two lines"):
            with_lora(tpcomm.parallelize(llama()))
        model = with_lora(llama(), use_dora=True)
        modules = list(model.modules())
        with pytest.raises(ValueError, match="only plain LoRA"):
            tpcomm.parallelize(model)
        assert list(model.modules()) == modules

    ranks.run(2, body)
