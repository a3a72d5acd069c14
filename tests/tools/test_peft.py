"""peft's LoRA under `parallelize`, against the same adapters in one process."""

import pytest
import torch
from torch.testing import assert_close

import tpcomm
from tests.models.tiny import tiny_model
from tests.nn.compare import assert_same_grads
from tests.tools.jobs import IDS, llama, lm_loss
from tests.tools.test_trainers import pytestmark, with_lora  # noqa: F401
from tpcomm.kernels.quantized import dequantize, quantize


def untied():
    return llama(tie_word_embeddings=False)


# A model, and the options of its adapters.
CASES = {
    "all linear": (llama, {}),
    "vocabulary": (untied, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "saved head": (untied, {"modules_to_save": ["lm_head", "norm"]}),
    "saved tie": (llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fused": (lambda: tiny_model("phi3", num_hidden_layers=1), {}),
    "Conv1D": (lambda: tiny_model("gpt2", num_hidden_layers=1), {"fan_in_fan_out": True}),
}


def assert_same_step(model, whole, rank):
    losses = [lm_loss(each, IDS[:4]) for each in (model, whole)]
    torch.autograd.backward(losses)
    assert_close(*losses)
    assert_same_grads(model, whole, rank, rtol=1e-4, atol=1e-5)
    return losses[1]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("first", ["adapters", "shards"])
@pytest.mark.parametrize("case", CASES)
def test_gradients_saving_and_merging(ranks, tmp_path, case, first, size):
    def body(comm):
        from peft import PeftModel

        make, options = CASES[case]
        whole = with_lora(make(), **options)
        if first == "adapters":
            model = with_lora(make(), **options)
            before = list(model.parameters())
            assert set(tpcomm.parallelize(model, verify=False).parameters()) == set(before)
        else:  # rank 0's seed counts
            model = with_lora(tpcomm.parallelize(make(), verify=False), 1 + comm.rank, **options)
        loss = assert_same_step(model.eval(), whole.eval(), comm.rank)
        assert model.get_nb_trainable_parameters() == whole.get_nb_trainable_parameters()

        model.save_pretrained(tmp_path)
        for base in make(), tpcomm.parallelize(make(), verify=False):
            assert_close(lm_loss(PeftModel.from_pretrained(base, tmp_path), IDS[:4]), loss)

        merged, expected = model.merge_and_unload(), whole.merge_and_unload()
        assert_close(tpcomm.full_state_dict(merged), expected.state_dict())
        assert_close(merged(IDS[:4]).logits, expected(IDS[:4]).logits, rtol=1e-4, atol=1e-4)

    ranks.run(size, body)


def test_several_adapters_are_added_mixed_and_deleted(ranks):
    def body(comm):
        from peft import LoraConfig

        models = with_lora(tpcomm.parallelize(llama(), verify=False)), with_lora(llama())
        for each in models:
            torch.manual_seed(5)
            targets = ["k_proj", "down_proj"]
            each.add_adapter(
                "new", LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
            )
            each.base_model.set_adapter(["default", "new"])
        assert_same_step(*models, comm.rank)
        names = ["new", "__base__", "default", "new"]
        assert_close(*(each.eval()(IDS[:4], adapter_names=names).logits for each in models))
        for each in models:
            each.zero_grad()
            each.add_weighted_adapter(["default", "new"], [0.3, 2.0], "both", "cat")
            each.set_adapter("both")
            each.delete_adapter("default")
        assert_same_step(*models, comm.rank)

    ranks.run(2, body)


def test_adapters_go_on_a_model_with_a_fused_loss_and_split_tokens(ranks):
    def body(comm):
        model = tpcomm.parallelize(llama(), verify=False, fused_loss=True, sequence_parallel=True)
        assert_same_step(
            with_lora(model, lora_bias=True), with_lora(llama(), lora_bias=True), comm.rank
        )

    ranks.run(2, body)


def test_pissa_starts_from_the_whole_weight_and_is_converted(ranks, tmp_path):
    def body(comm):
        from peft import PeftModel

        whole = with_lora(llama(), init_lora_weights="pissa")
        model = with_lora(tpcomm.parallelize(llama(), verify=False), init_lora_weights="pissa")
        model.save_pretrained(tmp_path / "start")
        assert_same_step(model, whole, comm.rank)
        for each in model, whole:
            torch.optim.SGD(each.parameters(), 0.1).step()
        start = str(tmp_path / "start")
        model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=start)
        assert list(model.peft_config) == ["default"]
        converted = PeftModel.from_pretrained(llama(), tmp_path / "end")
        assert_close(*(each(IDS[:4]).logits for each in (converted, whole)), rtol=1e-4, atol=1e-4)

    ranks.run(2, body)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_quantised_base_passes_gradients_and_is_not_kept_widened(ranks, tmp_path, format):
    def body(comm):
        from peft import PeftModel

        def make():
            return llama(16, 4, intermediate_size=192, tie_word_embeddings=False)

        def quantised():
            return tpcomm.quantize_(tpcomm.parallelize(make(), verify=False), format)

        model, whole = quantised(), make()
        for name, weight in whole.named_parameters():
            if weight.ndim == 2:
                its = model.get_submodule(name.removesuffix(".weight")).weight_format
                weight.data = dequantize(quantize(weight.data, its), its, weight.dtype)
        model, whole = with_lora(model), with_lora(whole)
        for weight in *model.parameters(), *whole.parameters():
            if weight.requires_grad and format == "int4":  # wider than the base, as over bf16
                weight.data = weight.data.double()

        def keep(tensor):
            assert not (tensor.is_floating_point() and tensor.shape in ((96, 64), (64, 96)))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            lm_loss(model.train(), IDS[:1, :5])
        loss = assert_same_step(model, whole, comm.rank)
        model.save_pretrained(tmp_path)
        assert_close(
            lm_loss(PeftModel.from_pretrained(quantised(), tmp_path).train(), IDS[:4]), loss
        )
        with pytest.raises(ValueError, match="cannot be merged into a quantised layer"):
            model.merge_and_unload()

    ranks.run(2, body)


def test_dropout_in_adapters_keeps_the_ranks_together(ranks):
    def body(comm):
        model = tpcomm.parallelize(with_lora(llama(), lora_dropout=0.3)).train()
        return [lm_loss(model, IDS[:4]).item() for _ in range(3)]

    first, second = ranks.run(2, body, check=True)
    assert first == second and len(set(first)) == 3


def test_other_methods_are_refused_in_either_order(ranks):
    def body(comm):
        import peft

        configs = {
            "only plain LoRA": lambda: peft.LoraConfig(use_dora=True),
            "only LoRA": peft.IA3Config,
            "only LoRA can": lambda: peft.PromptTuningConfig(
                task_type="CAUSAL_LM", num_virtual_tokens=2
            ),
        }
        for message, config in configs.items():
            model = tpcomm.parallelize(llama(), verify=False)
            modules = list(model.modules())
            with pytest.raises(ValueError, match=message):
                peft.get_peft_model(model, config())
            assert list(model.modules()) == modules
            model = peft.get_peft_model(llama(), config())
            modules = list(model.modules())
            with pytest.raises(ValueError, match=message):
                tpcomm.parallelize(model)
            assert list(model.modules()) == modules

    ranks.run(2, body)
