import pytest
import torch

from tpcomm._C import kernels
from tpcomm.kernels import Heads, Norm, cached_attention, definitions
from tpcomm.llama import Rope

# The KV head of each query head: plain, grouped, and groups that other ranks hold a part of.
KV_INDICES = [[0], [0, 1], [0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1, 2, 2]]


def rotated(x, position):
    """Rotation as a complex product, in fp64."""
    low, high = x.double().chunk(2, dim=-1)
    angles = position * 10000.0 ** -(torch.arange(low.shape[-1]).double() / low.shape[-1])
    turned = torch.complex(low, high) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def exact_step(qkv, kv_index, cache, position):
    """One sequence's output and cache."""
    heads, kv_heads, dim = len(kv_index), cache.shape[1], cache.shape[-1]
    q, k, v = qkv.view(-1, dim).split([heads, kv_heads, kv_heads])
    cache = cache.to(torch.float64, copy=True)
    cache[0, :, position], cache[1, :, position] = rotated(k, position), v
    keys, values = cache[:, kv_index, : position + 1]
    weights = (torch.einsum("hd,htd->ht", rotated(q, position), keys) / dim**0.5).softmax(-1)
    return torch.einsum("ht,htd->hd", weights, values).flatten(), cache


def problem(kv_index, dim, positions, dtype):
    heads, capacity = Heads.of(kv_index, dim), max(positions) + 1
    qkv = torch.randn(len(positions), (heads.query + 2 * heads.kv) * dim).to(dtype)
    cache = torch.randn(len(positions), 2, heads.kv, capacity, dim).to(dtype)
    return qkv, Rope().table(capacity, dim, "cpu"), heads, cache, torch.tensor(positions)


def native(qkv, rotary, heads, cache, positions, threads=1):
    out = qkv.new_empty(len(qkv), heads.query * heads.dim)
    layout = heads.query, heads.group, heads.skipped
    assert kernels.cached_attention(qkv, cache, rotary, positions, *layout, out, threads)
    return out


def check_step(attend, kv_index, dim, positions, dtype):
    qkv, _, _, cache, _ = given = problem(kv_index, dim, positions, dtype)
    expected = [exact_step(qkv[i], kv_index, cache[i], at) for i, at in enumerate(positions)]
    # The table's fp32 angles are off by about 1e-7 times the position.
    tolerance = 3 * torch.finfo(dtype).eps + 2e-6 + 4e-7 * max(positions)
    actual = attend(*given), cache
    for result, rows in zip(actual, zip(*expected, strict=True), strict=True):
        torch.testing.assert_close(
            result.double(), torch.stack(rows), rtol=tolerance, atol=tolerance
        )


def test_head_norms_match_fp64(isa, dtype):
    for kv_index, dim in zip(KV_INDICES[1:], [2, 64, 10, 80, 128], strict=True):
        qkv, rotary, heads, cache, positions = problem(kv_index, dim, [0, 9], dtype)
        norms = [Norm((0.5 + torch.rand(dim)).to(dtype), eps) for eps in (1e-6, 0.5)]
        q, k, v = qkv.double().view(2, -1, dim).split([heads.query, heads.kv, heads.kv], dim=1)
        q, k = (
            x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight
            for x, norm in zip((q, k), norms, strict=True)
        )
        exact = exact_step(torch.cat([q, k, v], dim=1)[1], kv_index, cache[1], 9)
        out, layout = qkv.new_empty(2, heads.query * dim), (heads.query, heads.group, heads.skipped)
        assert kernels.cached_attention(qkv, cache, rotary, positions, *layout, out, 1, norms)
        tolerance = 4 * torch.finfo(dtype).eps + 1e-5
        actual = out[1].double(), cache[1].double()
        torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance)


def test_native_step_matches_fp64(isa, dtype):
    for kv_index, dim in zip(KV_INDICES, [512, 2, 64, 10, 80, 128], strict=True):
        check_step(native, kv_index, dim, [0, 31, 32, 70], dtype)
    check_step(native, [0, 0, 1], 64, [511, 512, 5, 2100], dtype)
    check_step(native, [0] * 5 + [1] * 11 + [2] * 4, 48, [3, 530], dtype)  # several passes


@pytest.mark.parametrize("kv_index", KV_INDICES)
def test_plain_step_matches_fp64(kv_index, dtype):
    check_step(definitions.cached_attention, kv_index, 12, [0, 9, 40], dtype)


def test_wide_heads_and_fp64_fall_back():
    check_step(cached_attention, [0, 0], 514, [3], torch.float32)
    check_step(cached_attention, [0, 0], 8, [3], torch.float64)


def test_bits_do_not_depend_on_threads(isa):
    given = problem([0, 0, 1], 32, [1300, 7, 600], torch.float32)
    assert torch.equal(native(*given, threads=3), native(*given))


def test_only_positions_so_far_are_read(isa, dtype):
    _, _, _, cache, positions = given = problem([0, 0], 16, [4, 50], dtype)
    before = cached_attention(*given)
    cache[0, :, :, positions[0] + 1 :] = torch.nan
    assert torch.equal(cached_attention(*given), before)


def test_scores_far_beyond_the_range_of_exp(isa):
    qkv, _, _, cache, _ = given = problem([0, 0], 16, [1100], torch.float32)
    cache[:, 0] *= torch.linspace(1, 200, 1101)[:, None]
    torch.testing.assert_close(
        native(*given), definitions.cached_attention(*given), rtol=1e-3, atol=1e-3
    )
    qkv[0, 0] = torch.nan
    assert native(*given).isnan().tolist() == [[True] * 16 + [False] * 16]


@pytest.mark.parametrize("kv_index", KV_INDICES)
def test_causal_attention_is_every_step_at_once(kv_index):
    first, rotary, heads, cache, _ = problem(kv_index, 6, [6], torch.float32)
    qkv, stepped = torch.randn(1, 5, first.shape[1]), cache[0].clone()
    out = definitions.causal_attention(qkv, rotary, heads, cache)
    for position in range(5):
        expected, stepped = exact_step(qkv[0, position], kv_index, stepped, position)
        torch.testing.assert_close(out[0, position], expected.float())
    torch.testing.assert_close(cache[0], stepped.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.tensor([0, 5])}, "position 5 is outside"),
        ({"positions": torch.tensor([-1, 0])}, "position -1 is outside"),
        ({"positions": torch.tensor([0])}, "does not fit"),
        ({"rotary": torch.ones(4, 2, 4)}, "does not fit"),
        ({"qkv": torch.ones(2, 48)}, "does not fit"),
        ({"cache": torch.ones(2, 2, 2, 5)}, "the cache is"),
        ({"cache": torch.ones(2, 2, 2, 5, 7)}, "the cache is"),
        ({"cache": torch.ones(2, 2, 0, 5, 8)}, "the cache is"),
        ({"group": 0}, "do not fit"),
        ({"group": 1}, "do not fit"),
        ({"group": 3}, "do not fit"),
        ({"skipped": -1}, "do not fit"),
        ({"heads": 2**62}, "do not fit"),
        ({"out": torch.ones(2, 8)}, "wrong size"),
    ],
)
def test_sizes_are_checked_natively(change, message):
    qkv, rotary, _, cache, positions = problem([0, 0, 1], 8, [1, 4], torch.float32)
    good = {"qkv": qkv, "cache": cache, "rotary": rotary, "positions": positions}
    good |= {"heads": 3, "group": 2, "skipped": 0, "out": torch.ones(2, 24), "threads": 1}
    with pytest.raises(ValueError, match=message):
        kernels.cached_attention(*(good | change).values())
