"""`tpcomm.from_pretrained`, against transformers' own."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tpcomm
from tests.models.sweep import IDS
from tests.models.tiny import tiny_model
from tests.nccl.pools import gpu_ranks


def assert_loads_alike(ranks, size, folder, **options):
    def body(comm):
        torch.manual_seed(comm.rank)
        model = tpcomm.from_pretrained(folder, **options)
        torch.manual_seed(0)
        theirs = {name: value for name, value in options.items() if name != "model_class"}
        whole = type(model).from_pretrained(folder, **theirs)
        held, all_of_it = (sum(p.numel() for p in each.parameters()) for each in (model, whole))
        assert not model.training and held < 0.8 * all_of_it
        state = tpcomm.full_state_dict(model, device="cpu")
        assert_close(state, whole.state_dict(), rtol=0, atol=0)
        assert_close(dict(model.named_buffers()), dict(whole.named_buffers()), check_device=False)
        trained = [[p.requires_grad for p in each.parameters()] for each in (model, whole)]
        assert trained[0] == trained[1]  # and so, the same ties
        assert model.config.to_dict() == whole.config.to_dict()
        if model.can_generate():
            assert model.generation_config == whole.generation_config
        if model.dtype is torch.float32:
            logits = model(IDS.to(comm.device)).logits.cpu()
            assert_close(logits, whole(IDS).logits, rtol=1e-4, atol=1e-4)

    ranks.run(size, body)


@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [
        ("llama", 3, None),
        ("gemma3_text", 2, torch.bfloat16),
        ("mixtral", 3, None),  # renamed, and stacked from a tensor for each expert
        ("deepseek_v3", 2, torch.float16),
        ("gpt_oss", 2, None),
        ("gpt2", 2, None),
        ("internlm3", 2, None),
    ],
)
def test_sharded_files_load_as_in_transformers(ranks, tmp_path, kind, size, dtype):
    tiny_model(kind).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_loads_alike(ranks, size, tmp_path, dtype=dtype)


@pytest.mark.gpu
def test_the_shards_go_to_the_gpu(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    assert_loads_alike(gpu_ranks, 2, tmp_path)


def edit(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tied_weight_that_is_stored_twice(ranks, tmp_path, offset):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    edit(tmp_path, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"] + offset}))
    assert_loads_alike(ranks, 2, tmp_path)


@pytest.mark.parametrize(
    "kind",
    ["bert", *(pytest.param(each, marks=pytest.mark.slow) for each in ("roberta", "electra"))],
)
def test_a_tied_head_with_a_bias(ranks, tmp_path, kind):
    tiny_model(kind, "AutoModelForMaskedLM", num_hidden_layers=2).save_pretrained(tmp_path)
    assert_loads_alike(ranks, 2, tmp_path)


def test_what_it_saves_loads_again(ranks, tmp_path):
    whole = tiny_model("mixtral")
    whole.generation_config.max_new_tokens = 7
    whole.save_pretrained(tmp_path / "first")
    ranks.run(2, lambda _: tpcomm.from_pretrained(tmp_path / "first").save_pretrained(tmp_path))
    assert_close(
        *(load_file(each / "model.safetensors") for each in (tmp_path, tmp_path / "first"))
    )
    assert json.loads((tmp_path / "generation_config.json").read_text())["max_new_tokens"] == 7


NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(NAME), f"lack {NAME}"),
        (lambda w: w.update({NAME: w[NAME][1:]}), rf"{NAME} .* \(79, 48\), but the config"),
        (lambda w: w.update({NAME: w[NAME].to(torch.int8)}), f"{NAME} .* quantised"),
    ],
)
def test_what_cannot_be_loaded_is_named(ranks, tmp_path, change, message):
    tiny_model("llama").save_pretrained(tmp_path)
    edit(tmp_path, change)

    def body(comm):
        with pytest.raises(ValueError, match=message):
            tpcomm.from_pretrained(tmp_path)

    ranks.run(2, body)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def small_llama(**changes):
    return tiny_model("llama", num_hidden_layers=2, **changes)


def test_transformers_keywords_choose_the_files_and_the_settings(ranks, tmp_path):
    small_llama().save_pretrained(tmp_path / "inner")
    small_llama().half().save_pretrained(tmp_path / "inner", variant="half")
    (tmp_path / "inner/generation_config.json").unlink()
    edit_config(tmp_path / "inner", repetition_penalty=1.7)
    options = {"dtype": "auto", "attn_implementation": "eager", "use_cache": False}
    assert_loads_alike(ranks, 2, tmp_path, subfolder="inner", variant="half", **options)


def test_a_new_head_is_the_one_that_rank_0_draws(ranks, tmp_path):
    small_llama().save_pretrained(tmp_path)
    options = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    assert_loads_alike(ranks, 2, tmp_path, **options)
    small_llama().model.save_pretrained(tmp_path)  # this head is split
    assert_loads_alike(ranks, 2, tmp_path, model_class=transformers.LlamaForCausalLM)
    assert_loads_alike(ranks, 2, tmp_path, **options, vocab_size=70, ignore_mismatched_sizes=True)


def write_adapter(folder, base, **options):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)


@pytest.mark.parametrize("place", ["base", "alone"])
def test_an_adapter_is_applied(ranks, tmp_path, place):
    small_llama().save_pretrained(tmp_path / "base")
    write_adapter(tmp_path / place, tmp_path / "base", modules_to_save=["lm_head"], r=2)
    assert_loads_alike(ranks, 2, tmp_path / place)


def test_an_adapter_goes_on_a_quantised_model_and_is_saved_again(ranks, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 128}
    small_llama(**sizes).save_pretrained(tmp_path / "base")
    write_adapter(adapter := tmp_path / "adapter", tmp_path / "base", r=2)
    expected = transformers.AutoModelForCausalLM.from_pretrained(adapter)(IDS).logits.detach()

    def body(comm):
        model = tpcomm.from_pretrained(adapter, quantize="int8", verify=False)
        assert (model(IDS).logits - expected).norm() < 0.1 * expected.norm()
        model.save_pretrained(tmp_path)

    ranks.run(2, body)
    assert_close(*(load_file(each / "adapter_model.safetensors") for each in (tmp_path, adapter)))


def test_the_options_of_parallelize_work_on_a_model_that_is_quantised_as_it_is_read(
    ranks, tmp_path
):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 96}
    small_llama(**sizes).save_pretrained(tmp_path)

    def body(comm):
        plain = tpcomm.from_pretrained(tmp_path, quantize="int8", verify={"input_ids": IDS})
        options = {"fused_loss": True, "sequence_parallel": True, "verify": False}
        out = tpcomm.from_pretrained(tmp_path, quantize="int8", **options)(IDS, labels=IDS)
        assert out.logits is None
        assert_close(out.loss, plain(IDS, labels=IDS).loss, rtol=0.01, atol=0)

    ranks.run(2, body)


class Doubling:
    @staticmethod
    def from_pretrained(*args, **kwargs):
        model, info = transformers.LlamaForCausalLM.from_pretrained(*args, **kwargs)
        model.model.norm.weight.data = 2 * model.model.norm.weight.data
        return model, info


def test_what_would_give_another_model_is_refused(ranks, tmp_path):
    small_llama().save_pretrained(base := tmp_path / "base")
    write_adapter(tmp_path / "pissa", base, init_lora_weights="pissa")
    small_llama().save_pretrained(tmp_path / "gptq")
    edit_config(tmp_path / "gptq", quantization_config={"quant_method": "gptq", "bits": 4})
    small_llama().save_pretrained(tmp_path / "other")
    edit(tmp_path / "other", lambda weights: weights[NAME].mul_(1.01))

    def body(comm):
        for folder, options, message in [
            (tmp_path / "pissa", {}, "init_lora_weights='pissa'"),
            (base, {"model_class": Doubling}, "changes model.norm.weight after reading it"),
            (tmp_path / "gptq", {}, r"\(gptq\) is not supported"),
            (base, {"tp_plan": "auto"}, "tp_plan="),
            (base, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "device_map="),
            (tmp_path / "model.gguf", {}, "Llama.from_pretrained reads GGUF"),
        ]:
            with pytest.raises(ValueError, match=message):
                tpcomm.from_pretrained(folder, **options)
        with pytest.raises(tpcomm.MismatchError, match="different checkpoints"):
            tpcomm.from_pretrained([base, tmp_path / "other"][comm.rank])
        # transformers is left as it was.
        assert not transformers.AutoModel.from_pretrained(base).norm.weight.is_meta

    ranks.run(2, body)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_give_one_processs_text(ranks, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")

    def text(load):
        model = load(name, dtype=torch.float32)
        return model.generate(**ids, max_new_tokens=8, do_sample=False).tolist()

    expected = text(AutoModelForCausalLM.from_pretrained)
    assert ranks.run(2, lambda _: text(tpcomm.from_pretrained)) == [expected] * 2


@pytest.mark.slow
def test_the_real_bert_gives_one_processs_outputs(ranks):
    from transformers import AutoModel, AutoTokenizer

    name = "google-bert/bert-base-uncased"
    texts = ["Low water is at six.", "And high?"]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(name)(**inputs).to_tuple()

    def body(comm):
        with torch.no_grad():
            return tpcomm.from_pretrained(name, model_class=AutoModel)(**inputs).to_tuple()

    for actual in ranks.run(2, body):
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
