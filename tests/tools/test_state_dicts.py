"""A sharded model's state dicts under torch.save, safetensors and torch.distributed.checkpoint."""

import copy
import io
import pickletools
import time
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import tpcomm
from tests.tools.jobs import IDS, PLAN, batch, llama, lm_loss, mlp, run_launched
from tests.tools.test_guard import own_llama
from tpcomm.nn import HeadSplit, Layout, Style
from tpcomm.nn.shards import chunks
from tpcomm.nn.state.whole import WholeTensor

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
        state, optimizer = get_state_dict(model, adamw := stepped(model))
        dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id=tmp_path / "both")
        copies = copy.deepcopy({name: each.detach().cpu().clone() for name, each in state.items()})
        dcp.async_save(copies, checkpoint_id=tmp_path / "async").result()
        dcp.async_save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "blocking")).result()
        mixed = {name: 0.9 * x.double() + 0.1 * torch.clone(x) for name, x in state.items()}
        assert type(mixed["lm_head.weight"]) is WholeTensor
        dcp.save(mixed, checkpoint_id=tmp_path / "mixed")
        resumed = torch.optim.AdamW(model.parameters())
        resumed.load_state_dict(through_a_file(adamw.state_dict()))
        dcp.save(resumed.state_dict(), checkpoint_id=tmp_path / "resumed")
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
    assert_close(read_whole(tmp_path / "blocking"), saved, **EXACT)
    assert_close(read_whole(tmp_path / "mixed"), saved, check_dtype=False, rtol=1e-6, atol=1e-7)
    states = {int(at): each for at, each in read_whole(tmp_path / "resumed")["state"].items()}
    assert_close(states, optimizer.state_dict()["state"], rtol=1e-4, atol=1e-5)
    stepped(whole, optimizer)
    for size in (1, 3):
        for state in run_launched(ranks, size, resume, process_group=True):
            assert_close(state, whole.state_dict(), rtol=1e-4, atol=1e-5)


def test_repeating_weights_from_dcp_are_not_taken_for_equal_shards(ranks, tmp_path):
    def body(comm):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import set_model_state_dict

        whole = mlp()
        whole[0].weight.data[8:] = whole[0].weight.data[:8]
        dcp.save(whole.state_dict(), checkpoint_id=tmp_path)
        for load in nn.Module.load_state_dict, set_model_state_dict:
            model = tpcomm.parallelize(mlp(1), PLAN, verify=False)
            dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
            load(model, state)
            assert_close(model(batch()), whole(batch()))
        nn.init.uniform_(model[2].weight)
        model.load_state_dict(model.state_dict())
        with pytest.raises(tpcomm.MismatchError, match=r"same shard of 2\.weight"):
            model(batch())

    run_launched(ranks, 2, body, process_group=True)


def test_dcp_without_a_process_group_is_refused(ranks, tmp_path):
    def body(comm):
        import torch.distributed.checkpoint as dcp

        model = tpcomm.parallelize(llama())
        with pytest.raises(dcp.CheckpointException, match="init_process_group first"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(comm.rank))

    run_launched(ranks, 2, body)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    with zipfile.ZipFile(file) as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
        assert not any("tpcomm" in arg for op, arg, _ in operations if op.name == "GLOBAL")
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("size", [2, 3])
def test_each_rank_saves_the_whole_state_and_resumes_from_it(ranks, size):
    def body(comm):
        model, whole = tpcomm.parallelize(llama(), verify=False), llama()
        optimizer, expected = stepped(model), stepped(whole).state_dict()["state"]
        saved, saved_optimizer = through_a_file([model.state_dict(), optimizer.state_dict()])
        assert_close(saved, whole.state_dict(), rtol=1e-4, atol=1e-5)
        assert_close(saved_optimizer["state"], expected, rtol=1e-4, atol=1e-5)
        assert saved["lm_head.weight"].is_set_to(saved["model.embed_tokens.weight"])
        copies = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        stepped(model, optimizer)
        for state, optimizer_state in (saved, saved_optimizer), copies:
            other = tpcomm.parallelize(llama(seed=1), verify=False)
            resumed = torch.optim.AdamW(other.parameters())
            other.load_state_dict(state)
            resumed.load_state_dict(optimizer_state)
            stepped(other, resumed)
            assert_close(other.state_dict(), model.state_dict(), **EXACT)

    ranks.run(size, body)


def test_safetensors_sees_ties_and_never_gets_a_shard(ranks, tmp_path):
    whole = llama(seed=1)
    for kept in ("lm_head.weight", "model.embed_tokens.weight"):
        tied = {"lm_head.weight", "model.embed_tokens.weight"} - {kept}
        state = {name: x for name, x in whole.state_dict().items() if name not in tied}
        safetensors.torch.save_file(state, tmp_path / kept)

    def body(comm):
        from accelerate import PartialState
        from accelerate.utils import clean_state_dict_for_safetensors

        PartialState(cpu=True)  # for its logger
        for file in tmp_path.iterdir():
            model = tpcomm.parallelize(llama(), verify=False)
            safetensors.torch.load_model(model, file)
            assert_close(tpcomm.full_state_dict(model), whole.state_dict(), **EXACT)
        with pytest.raises(ValueError, match=r"tpcomm\.full_state_dict"):
            safetensors.torch.save(model.state_dict())
        with pytest.raises(ValueError, match=r"tpcomm\.full_state_dict"):
            model.save_pretrained(tmp_path / "folder", state_dict=model.state_dict())
        assert_close(clean_state_dict_for_safetensors(model.state_dict()), state, **EXACT)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict({k: x for k, x in state.items() if "embed" not in k})

    run_launched(ranks, 2, body)


def test_a_state_dict_loads_into_a_model_that_is_cut_in_another_way(ranks):
    def body(comm):
        source = tpcomm.parallelize(mlp(), PLAN, verify=False)
        merged = {"0": Style("column", parts=2), "2": Style("row", parts=2)}
        for other in tpcomm.parallelize(mlp(1), merged, verify=False), mlp(1):
            other.load_state_dict(source.state_dict())
            assert_close(tpcomm.full_state_dict(other), mlp().state_dict(), **EXACT)
        other = tpcomm.parallelize(mlp(1), PLAN, verify=False)
        other.load_state_dict(source.state_dict(), assign=True)
        assert_close(other(batch()), mlp()(batch()))

    ranks.run(2, body)


def own_files(rank, marked):
    """What a rank saved when state dicts held shards: with a mark of the rank, or before that."""
    saved = torch.load(Path(__file__).with_name("own-files") / f"marked-{rank}.pt")
    states = saved["model"], *saved["optimizer"]["state"].values()
    for value in (value for state in states for value in state.values() if not marked):
        vars(value).clear()
    return saved


@pytest.mark.parametrize("marked", [True, False])
def test_files_that_hold_a_ranks_own_shards_still_load(ranks, marked):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(1, 4)).square().sum().backward()
        optimizer.step()

    def resume(model_rank, optimizer_rank):
        model, optimizer = build()
        tpcomm.parallelize(model, PLAN, verify=False)
        model.load_state_dict(own_files(model_rank, marked)["model"])
        optimizer.load_state_dict(own_files(optimizer_rank, marked)["optimizer"])
        step(model, optimizer)
        return tpcomm.full_state_dict(model)

    def body(comm):
        error = ValueError if marked else tpcomm.MismatchError
        other = 1 - comm.rank if marked else 0
        for wrong in (other, comm.rank), (comm.rank, other):
            with pytest.raises(error, match=r"but this is rank|same (shard|rank's)"):
                resume(*wrong)
        return resume(comm.rank, comm.rank)

    whole, optimizer = build()
    step(whole, optimizer)
    step(whole, optimizer)
    for state in ranks.run(2, body):
        assert_close(state, whole.state_dict())


@pytest.mark.parametrize(
    ("backend", "elsewhere"),
    [
        ("shm", "forward"),
        pytest.param("shm", "torch", marks=pytest.mark.slow),
        pytest.param("shm", "closed", marks=pytest.mark.slow),
        pytest.param("gloo", "forward", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_saves_alone_is_refused_and_the_job_goes_on(ranks, backend, elsewhere):
    def body(comm):
        part = comm.split(0) if elsewhere == "closed" else comm
        model = tpcomm.parallelize(mlp(), PLAN, verify=False, comm=part)
        if comm.rank == 0:
            with pytest.raises(tpcomm.MismatchError, match=r"0\.weight .*tpcomm\.full_state_dict"):
                torch.save(model.state_dict(), io.BytesIO())
        if elsewhere == "closed":
            part.close()
            return
        if elsewhere == "torch":
            torch.distributed.barrier()
        assert_close(model(batch()), mlp()(batch()))
        assert_close(through_a_file(model.state_dict()), mlp().state_dict(), **EXACT)
        with pytest.raises(tpcomm.MismatchError, match="and another is reading"):
            model.state_dict()[f"{2 * comm.rank}.weight"].sum()

    # A rank that saw nothing of the other would wait for the timeout, and so pass the limit.
    run_launched(ranks, 2, body, process_group=elsewhere == "torch", backend=backend, limit=45)


@pytest.mark.slow
def test_a_slow_rank_is_awaited_though_a_third_waits_elsewhere(ranks):
    def body(comm):
        pair = comm.split(comm.rank // 2)
        model = tpcomm.parallelize(mlp(), PLAN, verify=False, comm=pair)
        time.sleep(11 if comm.rank == 1 else 0)
        assert_close(through_a_file(model.state_dict()), mlp().state_dict(), **EXACT)
        torch.distributed.barrier()

    run_launched(ranks, 3, body, process_group=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_slow_rank_is_awaited_though_it_has_closed_another_communicator(ranks, backend):
    def body(comm):
        model = tpcomm.parallelize(mlp(), PLAN, verify=False)
        with comm.split(0) as other:
            if comm.rank == 1:
                other.close()
                time.sleep(3.5)
            assert_close(through_a_file(model.state_dict()), mlp().state_dict(), **EXACT)

    ranks.run(2, body, backend=backend)


@pytest.mark.slow
def test_a_slow_rank_is_awaited_though_it_has_had_more_of_gloos_messages(ranks):
    def body(comm):
        model, loss = tpcomm.parallelize(mlp(), PLAN, verify=False), torch.zeros(1)
        sums = [torch.distributed.all_reduce(torch.ones(n), async_op=True) for n in (2**22, 1)]
        for each in sums:  # the second ends first
            each.wait()
        for sender in 1, 2:
            if comm.rank == sender:
                torch.distributed.send(loss, 0)
            elif comm.rank == 0:
                torch.distributed.recv(loss, sender)
        time.sleep(5 if comm.rank == 0 else 0)
        assert_close(through_a_file(model.state_dict()), mlp().state_dict(), **EXACT)

    run_launched(ranks, 3, body, process_group=True)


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
        for offsets, values in chunks(layout.shard(whole, rank), layout, rank):
            assert values.equal(whole.narrow(dim, offsets[dim], values.shape[dim]))
            assert distinct.setdefault(offsets, values.numel()) == values.numel()
    assert sum(distinct.values()) == whole.numel()
