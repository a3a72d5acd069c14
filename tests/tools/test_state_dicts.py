"""A sharded model's state dicts under torch.save, safetensors and torch.distributed.checkpoint."""

import copy
import io
import pickletools
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tpcomm
from tests.tools.jobs import IDS, PLAN, batch, llama, lm_loss, mlp, run_launched
from tests.tools.test_guard import own_llama
from tpcomm.nn import HeadSplit, Layout
from tpcomm.nn.shards import blocks

EXACT = {"rtol": 0, "atol": 0}


def stepped(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    optimizer.zero_grad()
    lm_loss(model, IDS[:4]).backward()
    optimizer.step()
    return optimizer


def read_whole(folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"))


def test_dcp_saves_whole_tensors_and_resumes_at_any_rank_count(ranks, tmp_path):
    def save(comm):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model = tpcomm.parallelize(llama())
        state, optimizer = get_state_dict(model, stepped(model))
        dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id=tmp_path / "both")
        copies = copy.deepcopy({name: each.detach().cpu().clone() for name, each in state.items()})
        dcp.async_save(copies, checkpoint_id=tmp_path / "async").result()
        with pytest.raises(ValueError, match="this stager would save each shard as if"):
            dcp.async_save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "blocking"))
        dcp.save(own_llama().state_dict(), checkpoint_id=tmp_path / "merged")

    def resume(comm):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        model = llama(seed=1) if comm.size == 1 else tpcomm.parallelize(llama(seed=1))
        optimizer = torch.optim.AdamW(model.parameters())
        states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(states, checkpoint_id=tmp_path / "both")
        set_state_dict(
            model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
        )
        stepped(model, optimizer)
        merged = own_llama(seed=1)
        dcp.load(merged.state_dict(), checkpoint_id=tmp_path / "merged")
        assert_close(tpcomm.full_state_dict(merged), tpcomm.full_state_dict(own_llama()), **EXACT)
        return tpcomm.full_state_dict(model)

    run_launched(ranks, 2, save, process_group=True)
    whole = llama()
    optimizer = stepped(whole)
    saved = read_whole(tmp_path / "both")["model"]
    assert_close(saved, whole.state_dict(), rtol=1e-4, atol=1e-5)
    assert_close(read_whole(tmp_path / "async"), saved, **EXACT)
    stepped(whole, optimizer)
    for size in (1, 3):
        for state in run_launched(ranks, size, resume, process_group=True):
            assert_close(state, whole.state_dict(), rtol=1e-4, atol=1e-5)


def test_what_dcp_would_save_wrongly_is_refused(ranks, tmp_path):
    def body(comm):
        import torch.distributed.checkpoint as dcp

        model = tpcomm.parallelize(llama())
        with pytest.raises(dcp.CheckpointException, match="init_process_group first"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(comm.rank))
        torch.distributed.init_process_group("gloo")
        optimizer = stepped(model, torch.optim.Adafactor(model.parameters()))
        with pytest.raises(dcp.CheckpointException, match="Adafactor's row_var does not have"):
            dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path / "factored")

    run_launched(ranks, 2, body)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    with zipfile.ZipFile(file) as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
        assert not any("tpcomm" in arg for op, arg, _ in operations if op.name == "GLOBAL")
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_ranks_own_state_dicts_load_as_before(ranks):
    def body(comm):
        model = tpcomm.parallelize(llama(tie_word_embeddings=False))
        optimizer = stepped(model)
        state, expected = model.state_dict(), copy.deepcopy(tpcomm.full_state_dict(model))
        for name, parameter in model.named_parameters():
            assert type(state[name]) is torch.Tensor
            assert state[name].size() == state[name].shape == parameter.shape
        without_marks = safetensors.torch.load(safetensors.torch.save(state))
        for each, assign in (state, False), (through_a_file(state), True), (without_marks, False):
            other = tpcomm.parallelize(llama(seed=1, tie_word_embeddings=False))
            other.load_state_dict(each, assign=assign)
            assert_close(tpcomm.full_state_dict(other), expected, **EXACT)
            assert_close(other(IDS).logits, model(IDS).logits)
        resumed = torch.optim.AdamW(other.parameters())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        stepped(other, resumed)
        stepped(model, optimizer)
        assert_close(other.state_dict(), model.state_dict(), **EXACT)

    ranks.run(2, body)


def test_rank_0s_shards_are_refused_elsewhere(ranks, tmp_path):
    def body(comm):
        model = tpcomm.parallelize(mlp(), PLAN)
        if comm.rank == 0:
            torch.save(model.state_dict(), tmp_path / "state.pt")
            safetensors.torch.save_file(model.state_dict(), tmp_path / "state.safetensors")
        comm.barrier()
        if comm.rank:
            with pytest.raises(ValueError, match="shard of rank 0 of 2, but this is rank 1"):
                model.load_state_dict(dict(torch.load(tmp_path / "state.pt")))
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "state.safetensors"))
        with pytest.raises(tpcomm.MismatchError, match="all ranks have loaded the same shard"):
            model(batch())

        model = tpcomm.parallelize(llama())
        with pytest.raises(ValueError, match=r"use tpcomm\.full_state_dict"):
            model.save_pretrained(tmp_path / "folder", state_dict=model.state_dict())
        assert not (tmp_path / "folder").exists()

    ranks.run(2, body)


@pytest.mark.parametrize("size", [1, 3])
def test_load_full_state_dict_is_the_inverse(ranks, size):
    def body(comm):
        for make in (own_llama, lambda seed: tpcomm.parallelize(llama(seed=seed))):
            model, state = make(seed=1), tpcomm.full_state_dict(make(seed=0))
            before, name = copy.deepcopy(model.state_dict()), "model.layers.0.mlp.up_proj.weight"
            for message, wrong in {
                f"the state lacks {name}": {k: v for k, v in state.items() if k != name},
                "the model lacks extra": {**state, "extra": torch.ones(1)},
                f"{name} has shape": {**state, name: state[name][1:]},
            }.items():
                with pytest.raises(ValueError, match=message):
                    tpcomm.load_full_state_dict(model, wrong)
            assert_close(model.state_dict(), before, **EXACT)
            result = tpcomm.load_full_state_dict(model, {**state, "extra": 1}, strict=False)
            assert tuple(result) == ([], ["extra"])
            assert_close(tpcomm.full_state_dict(model), state, **EXACT)
        model.load_state_dict(llama(seed=2).state_dict())  # whole tensors under the model's names
        assert_close(model(IDS).logits, llama(seed=2)(IDS).logits, rtol=1e-4, atol=1e-4)

    ranks.run(size, body)


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 16), st.integers(0, 1))
def test_the_ranks_blocks_tile_the_whole_tensor(kv_heads, group, size, dim):
    size = min(size, kv_heads * group)
    split = HeadSplit(kv_heads * group, kv_heads, size).qkv(2)
    whole = torch.arange(3 * split.length).view(-1, 3).transpose(0, dim)
    layout, distinct = Layout(whole.shape, dim, split), {}
    for rank in range(size):
        for offsets, values in blocks(layout.shard(whole, rank), layout, rank):
            assert values.equal(whole.narrow(dim, offsets[dim], values.shape[dim]))
            assert distinct.setdefault(offsets, values.numel()) == values.numel()
    assert sum(distinct.values()) == whole.numel()
