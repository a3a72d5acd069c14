"""`generate` on shards by tpcomm's kernels, against transformers' own on the whole model."""

import copy
import random
from collections import Counter
from contextlib import contextmanager
from types import MethodType
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import tpcomm
from tests import sim
from tests.models.tiny import UNEQUAL, tiny_model
from tests.nccl.pools import gpu_ranks
from tpcomm._C import lean

IDS = torch.randint(3, 60, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def marks_its_layers():
    """Older versions of transformers do so only beside the optional `kernels` package."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return hasattr(LlamaRMSNorm, "kernel_layer_name")


@pytest.fixture
def marked_layers():
    if not marks_its_layers():
        pytest.skip("needs a transformers that marks the layers which kernels may replace")


def pair(kind="llama", **changes):
    whole = tiny_model(kind, **UNEQUAL | changes, num_hidden_layers=2)
    return tpcomm.parallelize(copy.deepcopy(whole)), whole


def generated(model, ids=IDS, mask=MASK, tokens=6, **options):
    torch.manual_seed(0)
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "output_logits": True}
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)


def assert_same_text(model, whole, *args, **options):
    out, expected = (generated(each, *args, **copy.deepcopy(options)) for each in (model, whole))
    assert torch.equal(out.sequences, expected.sequences)
    assert_close(out.logits, expected.logits, **CLOSE)
    return out, expected


def cache_of(out):
    return out.get("cache", out.get("past_key_values"))


@contextmanager
def served_calls():
    """Counts the calls that each native kernel did not decline."""
    counts = Counter()

    def counting(name, kernel):
        def call(*operands):
            out = kernel(*operands)
            counts[name] += out is not None
            return out

        return call

    names = "linear", "rms_norm", "rotate", "attention"
    with mock.patch.multiple(lean, **{n: counting(n, getattr(lean, n)) for n in names}):
        yield counts


@pytest.mark.parametrize("kind", ["llama", "mistral", "phi3"])
def test_ways_to_generate(ranks, kind):
    def body(comm):
        model, whole = pair(kind, **({"sliding_window": None} if kind == "phi3" else {}))
        with served_calls() as counts:
            out, _ = assert_same_text(model, whole)
        assert counts["attention"] == 2 * 5 and counts["linear"]
        if marks_its_layers():
            assert counts["rms_norm"] and counts["rotate"] == (0 if kind == "phi3" else 2 * 2 * 5)
        assert [layer.keys.shape[1] for layer in cache_of(out).layers] == [2, 2]
        for options in (
            {"num_beams": 3},
            {"do_sample": True, "num_return_sequences": 2},
            {"cache_implementation": "static"},
            {"prefill_chunk_size": 4},
            {"use_cache": False},
        ):
            assert_same_text(model, whole, **options)
        assert_same_text(model, whole, IDS[:1].repeat(1, 2), None, prompt_lookup_num_tokens=3)
        assert_same_text(model, whole, IDS[:1], None, guidance_scale=1.5)

    ranks.run(2, body)


def test_a_users_cache_grows_in_place_and_is_left_as_transformers_leaves_it(ranks):
    def body(comm):
        from transformers import DynamicCache, DynamicLayer

        model, whole = pair()
        cache, addresses = DynamicCache(config=model.config), set()
        with torch.no_grad():
            model(IDS[:, :5], past_key_values=cache)
        attributes = [set(vars(each)) for each in model.modules()]

        def watch(ids, scores):
            addresses.add(cache.layers[1].keys.data_ptr())
            return scores

        mask = torch.ones_like(IDS)
        out = generated(model, IDS, mask, past_key_values=cache, logits_processor=[watch])
        expected = generated(whole, IDS, mask)
        assert_close(out.logits, expected.logits, **CLOSE)
        assert len(addresses) == 1 and cache_of(out) is cache
        assert {type(layer) for layer in cache.layers} == {DynamicLayer}
        assert [set(vars(each)) for each in model.modules()] == attributes
        held = cache_of(expected).layers[1].keys[:, comm.rank : comm.rank + 2]
        assert_close(cache.layers[1].keys, held, **CLOSE)
        following = [
            each(IDS[:, :1], past_key_values=its).logits
            for each, its in ((model, cache), (whole, cache_of(expected)))
        ]
        assert_close(*following, **CLOSE)

    ranks.run(2, body)


@pytest.mark.parametrize("window", [None, 1, 2, 40])
@torch.no_grad()
def test_a_growing_layer_is_a_dynamic_one_whatever_is_done_to_it(window):
    from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

    from tpcomm.sharder.transformers.cache import GrowingCaches

    pick, batch, handed_out = random.Random(window), 2, []
    layers = [DynamicSlidingWindowLayer(window) if window else DynamicLayer() for _ in range(2)]
    GrowingCaches().adopt([Cache(layers=layers[:1])])
    for step in range(600):
        action = pick.random() if step > 300 else 1
        if action < 0.03:
            order = torch.randint(batch, (batch := pick.randint(1, 3),))
            [layer.reorder_cache(order) for layer in layers]
        elif action < 0.06 and not window:
            [layer.crop(-2) for layer in layers]
        elif action < 0.09:  # a fork that shares the room writes first
            copy.copy(layers[0]).update(torch.ones(batch, 2, 1, 4), torch.ones(batch, 2, 1, 3))
        count = pick.choice([1] * 20 + [5])
        new = torch.randn(batch, 2, count, 4), torch.randn(batch, 2, count, 3)
        handed_out.append([layer.update(*new) for layer in layers])
        assert len({(each.get_seq_length(), each.keys.shape) for each in layers}) == 1
    for actual, expected in handed_out:
        assert all(map(torch.equal, actual, expected))


def test_a_users_attention_hooks_and_patches_are_respected(ranks):
    def body(comm):
        from transformers import AttentionInterface
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        def halved(*args, **kwargs):
            return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

        AttentionInterface.register("halved", halved)
        models = model, whole = pair()
        for name in "eager", "halved", "sdpa":  # also after sharding, and back
            [each.set_attn_implementation(name) for each in models]
            with served_calls() as counts:
                assert_same_text(model, whole, IDS, None)
            assert (counts["attention"] > 0) == (name == "sdpa")
        for each in models:
            first, second = each.model.layers
            first.mlp.up_proj.register_forward_hook(lambda layer, args, out: out * 2)
            second.input_layernorm.forward = torch.tanh
        assert_same_text(model, whole)
        assert second.input_layernorm.forward is torch.tanh

    ranks.run(2, body)


def test_a_model_that_the_fast_path_would_change_goes_without(ranks, marked_layers):
    def body(comm):
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        class Shifted(LlamaRMSNorm):  # it keeps the mark by which kernels replace its forward
            def forward(self, x):
                return super().forward(x) + 1

        Shifted.forward.__module__ = LlamaRMSNorm.__module__
        whole = tiny_model("llama", **UNEQUAL)
        whole.model.norm.__class__ = Shifted
        with mock.patch("warnings.warn") as warn:
            model = tpcomm.parallelize(copy.deepcopy(whole))
        assert ("without tpcomm's fast path" in str(warn.call_args_list)) == (comm.rank == 0)
        assert_same_text(model, whole)

    ranks.run(2, body)


def test_the_check_runs_a_model_whose_kernels_are_for_a_gpu(ranks, marked_layers):
    def body(comm):
        def for_a_gpu(self, *args, **kwargs):
            raise NotImplementedError("this kernel has no code for the CPU")

        model = tiny_model("llama", **UNEQUAL)
        functions = model.model.layers[0].self_attn._kernel_funcs
        replaced = [model.model.norm, model.model.layers[1].input_layernorm, *functions.values()]
        for module in replaced:  # as `kernels.kernelize` does
            module.forward = MethodType(for_a_gpu, module)
        tpcomm.parallelize(model, verify=True)
        assert all(module.forward.__func__ is for_a_gpu for module in replaced)
        assert list(model.model.layers[0].self_attn._kernel_funcs.values()) == replaced[2:]

    ranks.run(2, body)


def test_a_hub_kernel_that_would_read_shards_is_not_run(ranks):
    def body(comm):
        def fused(mlp, x):  # as a kernel does, it calls none of the layers
            gate, up = x @ mlp.gate_proj.weight.T, x @ mlp.up_proj.weight.T
            return (mlp.act_fn(gate) * up) @ mlp.down_proj.weight.T

        kind = type(tiny_model("llama").model.layers[0].mlp)
        with mock.patch.object(kind, "kernel_layer_name", "SwiGLUMLP", create=True):
            model, whole = pair()
            mlp = model.model.layers[0].mlp
            mlp.forward = MethodType(fused, mlp)  # `eval` may do so at any time
            assert_close(model(IDS).logits, whole(IDS).logits, **CLOSE)

    ranks.run(2, body)


def test_any_way_of_sampling_gives_one_text(ranks):
    def by_its_own_loop(model, ids=IDS):
        for _ in range(4):
            ids = torch.cat([ids, model.forward(ids).logits[:, -1].softmax(-1).multinomial(1)], 1)
        return ids

    def by_the_class(model):
        return type(model).generate(model, IDS, do_sample=True, max_new_tokens=4)

    def body(comm):
        model, whole = pair()
        for sample in by_its_own_loop, by_the_class:
            torch.manual_seed(0)
            expected = sample(whole)
            torch.manual_seed(comm.rank)
            assert torch.equal(sample(model), expected)

    ranks.run(2, body)


def test_ranks_that_part_at_a_later_token_are_stopped(ranks):
    def body(comm):
        def by_rank(ids, scores):
            return scores.roll(comm.rank, -1) if ids.shape[1] == 12 else scores

        model, _ = pair()
        with pytest.raises(tpcomm.MismatchError, match="input_ids"):
            generated(model, logits_processor=[by_rank])
        with pytest.raises(tpcomm.MismatchError, match="argument 0"):  # the guard is on again
            model(IDS + comm.rank)

    ranks.run(2, body)


def test_a_static_cache_may_be_sized_early_by_the_config(ranks):
    def body(comm):
        from transformers import StaticCache

        model, whole = pair()
        cache = StaticCache(config=model.config, max_cache_len=20)
        cache.early_initialization(2, 3, 8, torch.float32, "cpu")
        assert_same_text(model, whole, past_key_values=cache)
        generated(whole, past_key_values=cache)
        with pytest.raises(ValueError, match="has the whole model's 3 KV heads"):
            model(IDS[:, :1], past_key_values=cache)

    ranks.run(2, body)


def test_a_weight_that_another_library_quantised_is_refused_for_that(ranks):
    def body(comm):
        model = tiny_model("llama")
        packed = torch.zeros(48 * 48 // 2, 1, dtype=torch.uint8)  # as bitsandbytes stores 4 bits
        model.model.layers[0].self_attn.q_proj.weight = torch.nn.Parameter(packed, False)
        with pytest.raises(ValueError, match=r"q_proj: .* quantised weight.* quantize="):
            tpcomm.parallelize(model)

    ranks.run(2, body)


@pytest.mark.slow
def test_compiled_and_eager_ranks_generate_and_sample_together(ranks):
    def body(comm):
        model, whole = pair()
        if comm.rank == 0:
            model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
        assert_same_text(model, whole, cache_implementation="static")
        torch.manual_seed(comm.rank)
        with torch.no_grad():
            assert_close(model(IDS, use_cache=False).logits, whole(IDS).logits, **CLOSE)
        return torch.rand(()).item()

    assert len(set(ranks.run(2, body))) == 1


def captured(step, examples):
    """A backend that captures the traced step whole, for the simulator, which runs no Inductor."""
    values = [node.meta.get("example_value") for node in step.graph.nodes]
    assert all(x.is_cuda for x in values if isinstance(x, torch.Tensor))
    graph, first, fixed, outputs = torch.cuda.CUDAGraph(), [], [], []

    def run(*inputs):
        if not first:
            first.extend(inputs)
            return step(*inputs)
        if not fixed:  # the weights and the cache are the same tensors at each step
            fixed.extend(x if x is old else x.clone() for x, old in zip(inputs, first, strict=True))
            with torch.cuda.graph(graph):
                outputs.extend(step(*fixed))
        for target, x in zip(fixed, inputs, strict=True):
            if target is not x:
                target.copy_(x)
        graph.replay()
        return outputs

    return run


@pytest.mark.gpu
def test_on_gpus_a_static_cache_is_compiled_to_cuda_graphs():
    def body(comm):
        from transformers import CompileConfig

        model, whole = pair()
        expected = generated(whole).sequences
        inputs = model.to(comm.device), IDS.to(comm.device), MASK.to(comm.device)
        assert torch.equal(generated(*inputs).sequences.cpu(), expected)
        simulated = {"backend": captured, "mode": None, "dynamic": False}
        how = CompileConfig(**simulated, fullgraph=True) if sim.ACTIVE else CompileConfig()
        with mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as replay:
            out = generated(*inputs, cache_implementation="static", compile_config=how)
        assert torch.equal(out.sequences.cpu(), expected)
        return replay.call_count

    assert min(gpu_ranks.run(2, body, limit=600)) > 0


@pytest.mark.gpu
def test_on_gpus_a_step_with_a_static_cache_is_captured_by_hand():
    @torch.no_grad()
    def body(comm):
        from transformers import StaticCache

        model, whole = pair()
        ids, cache = IDS.to(comm.device), StaticCache(config=model.config, max_cache_len=9)
        cache.early_initialization(2, 3, 8, torch.float32, comm.device)
        model.to(comm.device)(ids[:, :4], past_key_values=cache)
        token, graph, steps = ids[:, 4:5].clone(), torch.cuda.CUDAGraph(), []
        model(token, past_key_values=cache)
        with torch.cuda.graph(graph):
            logits = model(token, past_key_values=cache).logits
        for position in range(5, 9):
            token.copy_(ids[:, position, None])
            graph.replay()
            steps.append(logits.cpu())
        assert_close(torch.cat(steps, 1), whole(IDS).logits[:, 5:], rtol=1e-3, atol=1e-3)

    gpu_ranks.run(2, body)
