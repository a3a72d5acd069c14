"""The native list of calls, by itself. tests/llama/test_replay.py runs a model on it."""

import pytest
import torch

from tpcomm._C.replay import CallList
from tpcomm.kernels import Norm, Weight, definitions
from tpcomm.llama import Rope


def test_calls_run_in_order_on_the_present_values():
    table, norm, weight = torch.randn(4, 6), Norm(torch.rand(6), 1e-5), Weight(torch.randn(10, 6))
    ids, rows, out = torch.tensor([5, 2]), torch.empty(2, 6), torch.empty(2, 5)
    calls = CallList()
    assert calls.embedding(ids, Weight(table), 3, 9, rows)
    calls.python(lambda: rows.add_(1))
    assert calls.norm_linear(rows, norm, weight, None, True, out)
    for held, other in [(3, 2), (6, 7)]:  # the ends of this rank's run, and the ids beside them
        ids.copy_(torch.tensor([held, other]))
        weight.values.normal_()
        assert calls.run(1)
        expected = torch.stack([table[held - 3], torch.zeros(6)]) + 1
        torch.testing.assert_close(out, definitions.norm_linear(expected, norm, weight, None, True))
    with pytest.raises(ValueError, match="cannot grow"):
        calls.python(print)


def test_what_has_no_kernel_is_not_appended():
    calls, out, norm = CallList(), torch.full((2, 6), 7.0), Norm(torch.ones(6), 1e-5)
    assert not calls.embedding(torch.tensor([0, 1]), Weight(torch.ones(6, 4).T), 0, 4, out)
    assert not calls.embedding(torch.tensor([0, 1]).int(), Weight(torch.ones(4, 6)), 0, 4, out)
    assert not calls.norm_linear(out + 1, norm, Weight(torch.ones(6, 6).half()), None, False, out)
    assert calls.run(1) and (out == 7).all()
    with pytest.raises(ValueError, match="weight format other"):
        calls.norm_linear(out + 1, norm, Weight(torch.ones(6, 6), "other"), None, False, out)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.set_(torch.ones(4, 4)),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.resize_(2, 4),
        lambda x: x.t_(),
        lambda x: setattr(x, "data", x.view(torch.int32)),
    ],
)
def test_nothing_runs_once_a_tensor_has_other_memory(change):
    calls, table, out = CallList(), torch.ones(4, 4), torch.zeros(1, 4)
    calls.embedding(torch.tensor([3]), Weight(table), 0, 4, out)
    change(table)
    assert not calls.run(1) and not out.any()


def test_ids_and_positions_are_checked_on_every_run():
    calls, ids, positions = CallList(), torch.tensor([0]), torch.tensor([2])
    qkv, cache, rotary = torch.empty(1, 24), torch.zeros(1, 2, 1, 3, 8), Rope().table(3, 8, "cpu")
    calls.embedding(ids, Weight(torch.randn(4, 24)), 0, 9, qkv)
    calls.cached_attention(qkv, cache, rotary, positions, 1, 1, 0, None, torch.empty(1, 8))
    assert calls.run(1)
    positions += 1
    with pytest.raises(ValueError, match="position 3 is outside"):
        calls.run(1)
    for outside in (-1, 9, 2**62):
        ids.fill_(outside)
        with pytest.raises(IndexError, match=f"token id {outside} is outside a vocabulary of 9"):
            calls.run(1)
    with pytest.raises(ValueError, match="threads"):
        calls.run(0)
