import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import tpcomm
from tests.checkpoint.models import Mixed, adam, assert_same, step, trained, whole
from tpcomm.checkpoint import values
from tpcomm.nn import ColumnParallelLinear, RowParallelLinear

VERSION_1 = Path(__file__).with_name("version-1")  # `save_numbered` on 2 ranks; never rewrite it


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(2, 1), (2, 3), (1, 4), (4, 2), (3, 3)])
def test_training_goes_on_at_another_rank_count(ranks, tmp_path, saved_on, loaded_on):
    def first(comm):
        model, optimizer = trained(comm)
        tpcomm.save(tmp_path / "a" / "b", model, optimizer)
        saved = whole(model)
        step(model, optimizer, comm, 2)
        return saved, whole(model)

    def second(comm):
        model = Mixed(comm, seed=9)
        optimizer = adam(model, lr=5.0)
        assert tpcomm.load(tmp_path / "a" / "b", model, optimizer) is None
        assert model.head.weight is model.embed.weight
        loaded = whole(model)
        step(model, optimizer, comm, 2)
        layout = tpcomm.nn.layouts(model)["qkv.weight"]  # a gather reads one copy of shared rows
        expected = layout.shard(whole(model)["qkv.weight"], comm.rank)
        torch.testing.assert_close(model.qkv.weight, expected)
        return loaded, whole(model)

    saved, stepped = ranks.run(saved_on, first)[0]
    for loaded, resumed in ranks.run(loaded_on, second):
        assert_same(loaded, saved)
        torch.testing.assert_close(resumed, stepped)


def test_each_element_is_written_once_and_every_rank_writes(ranks, tmp_path):
    def body(comm):
        model = Mixed(comm, 0)
        tpcomm.save(tmp_path, model)
        return sum(t.numel() for name, t in whole(model).items() if name != "head.weight")

    elements = ranks.run(3, body)[0]
    files = sorted(tmp_path.glob("*.safetensors"))
    counts = [sum(t.numel() for t in load_file(file).values()) for file in files]
    assert len(counts) == 3 and min(counts) > 0 and sum(counts) == elements
    assert {path.stat().st_mode for path in files} == {(tmp_path / "manifest.json").stat().st_mode}


def test_any_split_loads_any_other(ranks, tmp_path):
    def body(comm):
        generator = torch.Generator().manual_seed(0)

        def draw():
            """Column- or row-parallel, with parts that may be empty."""
            kind, low, high = torch.randint(7, (3,), generator=generator).tolist()
            low, high = sorted([low, high])
            layer = ColumnParallelLinear if kind % 2 else RowParallelLinear
            return layer(6, 6, split=[low, high - low, 6 - high])

        for seed in range(12):
            torch.manual_seed(seed)
            source, target = draw(), draw()
            tpcomm.save(tmp_path, source)
            tpcomm.load(tmp_path, target)
            assert_same(whole(target), whole(source))
            plain = nn.Linear(6, 6)
            tpcomm.load(tmp_path, plain)
            assert_same(dict(plain.state_dict()), whole(source))

    ranks.run(3, body)
    assert len(list(tmp_path.iterdir())) == 4  # nothing of the earlier saves is left


def test_a_parallelized_model_loads_into_the_plain_one(ranks, tmp_path):
    def mlp(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4)).bfloat16()

    def body(comm):
        tpcomm.save(tmp_path, tpcomm.parallelize(mlp(0), {"0": "column", "2": "row"}))
        plain = mlp(1)
        tpcomm.load(tmp_path, plain)
        assert_same(plain.state_dict(), mlp(0).state_dict())

    ranks.run(2, body)


def test_extra_values_and_a_modules_extra_state(ranks, tmp_path):
    class Noted(nn.Linear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    def body(comm):
        source, target, table = Noted(2, 2), Noted(2, 2), torch.arange(6.0).view(2, 3)
        source.note = {"seen": (1, "two")}
        extra = {"rank": comm.rank, 1: table, "1": table.T, "empty": table[:0]}
        tpcomm.save(tmp_path, source, extra=extra)
        loaded = tpcomm.load(tmp_path, target)
        assert target.note == source.note and loaded.keys() == extra.keys()
        for key, value in {**extra, "rank": 0}.items():
            assert_same(loaded[key], value)

    ranks.run(2, body)


def test_data_parallel_copies_may_save_to_one_path_at_once(ranks, tmp_path):
    def body(comm):
        with comm.split(comm.rank // 2) as copy:
            model, other = Mixed(copy, 1), Mixed(copy, 2)
            for _ in range(3):
                tpcomm.save(tmp_path / "shared", model)
            comm.barrier()
            tpcomm.load(tmp_path / "shared", other)
            assert_same(whole(other), whole(model))

    ranks.run(4, body)
    assert [path.name for path in tmp_path.iterdir()] == ["shared"]


_PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(
        _PLAIN,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_PLAIN, inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_values_survive_strict_json(value):
    text = json.dumps(values.encode(value, "value", None), allow_nan=False)
    assert repr(values.decode(json.loads(text), None)) == repr(value)


def numbered(shape, start):
    return torch.arange(math.prod(shape)).view(shape) + float(start)


def save_numbered(comm, path):
    model = Mixed(comm, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    layouts = tpcomm.nn.layouts(model)
    for name, parameter in model.named_parameters():
        layout = layouts[name]
        parameter.data = layout.shard(numbered(layout.shape, 0), comm.rank)
        momentum = layout.shard(numbered(layout.shape, 100), comm.rank)
        optimizer.state[parameter]["momentum_buffer"] = momentum
    tpcomm.save(path, model, optimizer, extra={"step": 3, "pair": (1, math.inf)})


@pytest.mark.parametrize("written", ["by version 1", "now"])
def test_the_version_1_fixture_loads(ranks, tmp_path, written):
    path = tmp_path if written == "now" else VERSION_1
    if written == "now":
        ranks.run(2, save_numbered, path)

    def body(comm):
        model = Mixed(comm, 0)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        assert tpcomm.load(path, model, optimizer) == {"step": 3, "pair": (1, math.inf)}
        assert model.count == 5 and optimizer.param_groups[0]["lr"] == 0.25
        layouts = tpcomm.nn.layouts(model)
        for name, parameter in model.named_parameters():
            layout, momentum = layouts[name], optimizer.state[parameter]["momentum_buffer"]
            assert_same(parameter, layout.shard(numbered(layout.shape, 0), comm.rank))
            assert_same(momentum, layout.shard(numbered(layout.shape, 100), comm.rank))

    ranks.run(3, body)


def test_a_file_is_not_opened_again_for_each_small_tensor(ranks, tmp_path):
    def body(comm):
        import safetensors

        model = torch.nn.ParameterList(list(torch.randn(300, 4)))
        tpcomm.save(tmp_path, model)
        with mock.patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as opening:
            tpcomm.load(tmp_path, model)
        return opening.call_count

    assert ranks.run(1, body) == [2]
