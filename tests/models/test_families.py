"""A varied part of the sweep, the models that need no plan, and the check of a shipped plan."""

import pytest
import torch
from torch.testing import assert_close

import tpcomm
from tests.models import sweep
from tests.models.tiny import tiny_model
from tests.nn.compare import assert_same_grads

EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen2_moe", "llama4_text"]
# With the first three, the shipped plan alone leaves out parameters that act on split activations.
OTHERS = [
    "apertus",
    "param2moe",
    "sarvam_moe",
    "olmo2",
    "gpt_neox",
    "cohere",
    "qwen3_next",
    "jamba",
]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", EXPERTS + OTHERS)
def test_logits_gradients_and_text(ranks, kind, size):
    verdict, share, reason = sweep.result_of(ranks, size, kind)
    assert verdict == "right" and share < 0.9, reason


@pytest.mark.parametrize("kind", ["apertus", "param2moe", "sarvam_moe"])
def test_the_check_catches_a_shipped_plan_that_is_taken_as_it_is(ranks, kind):
    def body(comm):
        model = tiny_model(kind)
        block = "mlp" if kind == "apertus" else "self_attn"
        styles = {"colwise": "column", "rowwise": "row"}
        plan = {n: styles[s] for n, s in model.tp_plan.items() if block in n and s in styles}
        with pytest.raises(ValueError, match=rf"wrong for .*{block}\..* gradient .*'sum_grad'"):
            tpcomm.parallelize(model, plan)

    ranks.run(2, body)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_a_layer_of_experts_makes_one_all_reduce(ranks, kind):
    def body(comm):
        block, calls = tpcomm.parallelize(tiny_model(kind), verify=False).model.layers[-1].mlp, []
        with comm.timed(), tpcomm.nn.unguarded(), torch.no_grad():  # where no op is fused
            transport = comm.transport_for(sweep.IDS)
            usual = transport.all_reduce
            transport.all_reduce = lambda *operands: calls.append(usual(*operands))
            block(torch.ones(1, 3, 48))
        return len(calls)

    assert ranks.run(2, body) == [1, 1]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "auto", "changes"),
    [
        ("gpt2", "AutoModelForCausalLM", {}),
        ("bert", "AutoModelForMaskedLM", {}),
        ("distilbert", "AutoModelForMaskedLM", {"hidden_dim": 80}),
        ("modernbert", "AutoModelForMaskedLM", {}),
        ("vit", "AutoModelForImageClassification", {"image_size": 8, "patch_size": 4}),
    ],
)
def test_models_without_a_tp_plan(ranks, kind, auto, changes, size):
    def body(comm):
        whole, model = (tiny_model(kind, auto, **changes) for _ in range(2))
        tpcomm.parallelize(model)
        assert sum(map(torch.numel, model.parameters())) < 0.75 * whole.num_parameters()
        x = torch.linspace(-3, 3, 384).view(2, 3, 8, 8).sin() if kind == "vit" else sweep.IDS
        outputs = [each(x).logits for each in (model, whole)]
        assert_close(*outputs, rtol=1e-4, atol=1e-4)
        torch.autograd.backward([each.sin().sum() for each in outputs])
        assert_same_grads(model, whole, comm.rank, rtol=1e-3, atol=1e-3)

    ranks.run(size, body)


def test_the_check_leaves_the_random_state_gradients_and_hooks(ranks):
    def body(comm):
        model, calls = tiny_model("llama"), []
        handle = model.model.norm.register_forward_hook(lambda *_: calls.append(1))
        model.model.norm.weight.grad = kept = torch.ones(48)
        state = torch.get_rng_state()
        tpcomm.parallelize(model)
        assert torch.equal(torch.get_rng_state(), state) and not calls
        assert [p.grad for p in model.parameters() if p.grad is not None] == [kept]
        model(sweep.IDS)
        handle.remove()
        model(sweep.IDS)
        assert calls == [1]

    ranks.run(2, body)
