"""`fused_loss` and `sequence_parallel` on transformers' models, against the same in one process."""

import copy
import inspect
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tpcomm
from tests.models.tiny import tiny_model
from tests.nccl.pools import gpu_ranks
from tests.nn.compare import assert_same_grads
from tests.ops.compiling import compiled
from tests.tools.jobs import run_launched
from tpcomm.nn import keep_collectives

BOTH = {"fused_loss": True, "sequence_parallel": True}
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 0.5},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.4},
    "mixtral": {"output_router_logits": True},
    "olmo": {"clip_qkv": 0.3},
    "opt": {"ffn_dim": 80, "word_embed_proj_dim": 48},
}
SLOW = ["qwen3", "cohere", "granite", "mixtral", "olmo", "opt", "gpt2", "phi3"]
SLOW += ["deepseek_v3", "llama4_text"]


def tiny(kind="llama", **changes):
    return tiny_model(kind, **{"num_hidden_layers": 2, **VARIANTS.get(kind, {}), **changes})


def batch(rows, length, device="cpu"):
    ids = torch.randint(3, 67, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, : length // 3] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: each.to(device) for name, each in inputs.items()}


def assert_same_step(model, whole, comm, shapes=((2, 7),), run=None, near=1e-4, **options):
    """All forwards come before one backward, so that each must remember its own length."""
    losses = []
    for each, call in (model, model if run is None else run), (whole, whole):
        each.zero_grad()
        outs = [call(**batch(*shape, each.device), **options) for shape in shapes]
        losses.append(torch.stack([out.loss for out in outs]))
        losses[-1].sum().backward()
    assert_close(*losses, rtol=near, atol=0)
    assert_same_grads(model, whole, comm.rank, rtol=near, atol=near / 5)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("llama", 2),
        ("gemma2", 3),
        *(pytest.param(kind, 2 + i % 2, marks=pytest.mark.slow) for i, kind in enumerate(SLOW)),
    ],
)
def test_any_length_trains_and_generates_as_in_one_process(ranks, kind, size):
    def body(comm):
        whole, model = tiny(kind), tpcomm.parallelize(tiny(kind), **BOTH)
        assert inspect.signature(model.forward) == inspect.signature(whole.forward)
        assert_same_step(model, whole, comm, [(2, 7), (1, 2), (3, 6)])
        assert_same_step(model, whole, comm, num_items_in_batch=torch.tensor(5))
        inputs = batch(2, 8)
        assert model(**inputs).logits is None
        del inputs["labels"]
        outs = [each(**inputs, output_hidden_states=True) for each in (model, whole)]
        assert_close(*[(out.logits, out.hidden_states) for out in outs], rtol=1e-4, atol=1e-4)
        quiet = {"output_router_logits": False} if kind == "mixtral" else {}
        texts = [each.generate(**inputs, max_new_tokens=3, **quiet) for each in (model, whole)]
        assert torch.equal(*texts)

    ranks.run(size, body)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.name()] += 1
        return operator(*args, **kwargs or {})


def test_a_layer_keeps_no_whole_hidden_state_and_gathers_once_for_each_block(ranks):
    def body(comm):
        model, seen, saved = tpcomm.parallelize(tiny(), **BOTH, verify=False), [], []
        for layer in model.model.layers:
            for norm in layer.input_layernorm, layer.post_attention_layernorm:
                norm.register_forward_hook(lambda _, args, out: seen.append(out.shape))
        model.model.norm.register_forward_pre_hook(lambda *_: saved.append("end"))

        def note(x):
            saved.append(x.numel() if x.shape[-1:] == (48,) else 0)
            return x

        with Counting() as counting, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(**batch(2, 7))
        assert seen == [(2, 4 - comm.rank, 48)] * 4
        assert 2 * 7 * 48 not in saved[: saved.index("end")]
        names = "all_gather_linear", "linear_reduce_scatter", "all_gather", "linear_all_reduce"
        assert [counting.calls[f"tpcomm::{name}"] for name in names] == [4, 4, 1, 0]

    ranks.run(2, body)


def test_checkpointing_copies_and_autocast(ranks):
    def body(comm):
        whole, model = tiny().train(), tpcomm.parallelize(tiny(), **BOTH, verify=False).train()
        selective = {"use_reentrant": False, "context_fn": keep_collectives}
        for options in {"use_reentrant": True}, selective, {"use_reentrant": False}:
            model.gradient_checkpointing_enable(options)
            assert_same_step(model, whole, comm, [(2, 7), (1, 4)])
        assert_same_step(copy.deepcopy(model), whole, comm)

        def narrowed(**inputs):
            with torch.autocast("cpu", torch.bfloat16):
                return model(**inputs)

        assert_same_step(model, whole, comm, run=narrowed, near=0.1)

    ranks.run(2, body)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 cannot trace the overrides")
def test_compiled(ranks):
    def body(comm):
        whole, model = tiny(), tpcomm.parallelize(tiny(), **BOTH, verify=False)
        assert_same_step(model, whole, comm, [(2, 7), (2, 10)], run=compiled(model))

    ranks.run(2, body)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "opt"])
def test_lora_with_trained_norms_and_head(ranks, kind):
    def adapted():
        from peft import LoraConfig, get_peft_model

        saved = ["lm_head", "input_layernorm", "self_attn_layer_norm"]
        config = LoraConfig(
            target_modules="all-linear", init_lora_weights=False, modules_to_save=saved
        )
        return get_peft_model(tiny(kind, tie_word_embeddings=False), config).eval()

    def body(comm):
        assert_same_step(tpcomm.parallelize(adapted(), **BOTH), adapted(), comm)

    ranks.run(2, body)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_replicas_of_two_ranks(ranks, wrapper):
    def body(comm):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        with comm.split(comm.rank // 2) as pair:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
            whole, model = tiny(), tpcomm.parallelize(tiny(), **BOTH, comm=pair)
            if wrapper == "ddp":
                run = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
            else:
                for module in *model.model.layers, model:
                    run = fully_shard(module, mesh=mesh)
            optimizers = [torch.optim.SGD(each.parameters(), 0.3) for each in (model, whole)]
            for _ in range(2):
                run(**batch(2, 7 + comm.rank // 2)).loss.backward()
                ((whole(**batch(2, 7)).loss + whole(**batch(2, 8)).loss) / 2).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_close(tpcomm.full_state_dict(model), whole.state_dict(), rtol=1e-4, atol=1e-5)

    run_launched(ranks, 4, body, process_group=True)


def test_dropout_on_uneven_tokens_gives_the_gradient_of_its_own_loss(ranks):
    def body(comm):
        model = tpcomm.parallelize(tiny("gpt2").double(), **BOTH, verify=False).train()
        model.transformer.h[1].mlp.c_proj.register_forward_hook(lambda *_: None)  # all tokens
        weight = model.transformer.h[0].ln_1.weight

        def loss(shift):
            torch.manual_seed(0)
            weight.data[0] += shift
            return model(**batch(2, 7)).loss

        loss(0).backward()
        states = comm.all_gather(torch.get_rng_state()[None])
        assert torch.equal(*states)
        assert_close(weight.grad[0], (loss(1e-5) - loss(-2e-5)) / 2e-5, rtol=1e-4, atol=0)

    ranks.run(2, body)


class Shifting(nn.LayerNorm):
    """Looks like a norm, but reads the token before."""

    def forward(self, x):
        return super().forward(x + x.roll(1, 1))


def test_what_an_option_cannot_serve_is_refused(ranks):
    def body(comm):
        model = tiny()
        model.model.layers[1].input_layernorm = Shifting(48)
        with pytest.raises(ValueError, match="sequence_parallel cannot serve this Llama"):
            tpcomm.parallelize(model, sequence_parallel=True)
        with pytest.raises(ValueError, match="head and labels, which LlamaModel lacks"):
            tpcomm.parallelize(model.model, fused_loss=True, verify=False)
        with pytest.raises(ValueError, match="are for transformers' models"):
            tpcomm.parallelize(nn.Sequential(nn.Linear(2, 2)), {"0": "column"}, fused_loss=True)
        assert not any(layout.split for layout in tpcomm.nn.layouts(model).values())

        tpcomm.parallelize(model, fused_loss=True, verify=False)
        for use, change in {
            "sigmoid": torch.sigmoid,
            "clamp": lambda logits: logits.clamp(max=1),
            "a sum": lambda logits: logits + 1,
            "a choice of columns": lambda logits: logits[..., :5],
            "a product with a Tensor": lambda logits: logits * torch.ones(67),
        }.items():
            hook = model.lm_head.register_forward_hook(lambda _, args, out, f=change: f(out))
            with hook, pytest.raises(ValueError, match=f"logits meet {use}"):
                model(**batch(1, 4))
        assert model(batch(1, 4)["input_ids"]).logits.shape == (1, 4, 67)

    ranks.run(2, body)


@pytest.mark.slow
def test_from_pretrained_with_adapters_on_a_quantised_base(ranks, tmp_path):
    tiny(hidden_size=96, head_dim=32, intermediate_size=128).save_pretrained(tmp_path)

    def body(comm):
        from peft import LoraConfig, get_peft_model

        results = []
        for options in BOTH, {}:
            torch.manual_seed(0)
            model = tpcomm.from_pretrained(tmp_path, quantize="int4", **options)
            config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
            out = get_peft_model(model, config).train()(**batch(2, 7))
            assert (out.logits is None) == bool(options)
            out.loss.backward()
            results.append([out.loss, *(p.grad for p in model.parameters() if p.requires_grad)])
        assert_close(*results, rtol=1e-4, atol=1e-5)

    ranks.run(2, body)


@pytest.mark.slow
def test_a_trainer_accumulates_and_evaluates_as_in_one_process(ranks, tmp_path):
    def train(model, prepare):
        from transformers import Trainer, TrainingArguments

        rows = batch(8, 7)
        data = [{name: each[row] for name, each in rows.items()} for row in range(8)]
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"num_train_epochs": 1, "gradient_checkpointing": True, "use_cpu": True}
        options |= {"optim": "sgd", "learning_rate": 0.3, "save_strategy": "no"}
        trainer = prepare(Trainer(model, TrainingArguments(tmp_path, **options), None, data, data))
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        return losses, tpcomm.full_state_dict(model)

    def sharded(comm):
        return train(tpcomm.parallelize(tiny(), **BOTH), tpcomm.prepare)

    (expected,) = run_launched(ranks, 1, lambda _: train(tiny(), lambda t: t), variables=False)
    assert_close(run_launched(ranks, 2, sharded), [expected] * 2, rtol=1e-4, atol=1e-5)


def test_a_model_that_calls_torchs_loss_itself(ranks):
    def body(comm):
        def t5():
            options = {"d_kv": 8, "d_ff": 20, "num_decoder_layers": 1, "decoder_start_token_id": 0}
            return tiny_model("t5", "AutoModelForSeq2SeqLM", num_hidden_layers=1, **options)

        assert_same_step(tpcomm.parallelize(t5(), fused_loss=True, verify=False), t5(), comm)

    ranks.run(2, body)


@pytest.mark.gpu
def test_on_gpus():
    def body(comm):
        model = tpcomm.parallelize(tiny("gemma2").to(comm.device), **BOTH)
        assert_same_step(model, tiny("gemma2").to(comm.device), comm)

    gpu_ranks.run(2, body)
