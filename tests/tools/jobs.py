"""What the tests of sharded models among other tools share."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import free_port

IDS = torch.randint(3, 33, (24, 8), generator=torch.Generator().manual_seed(0))
PLAN = {"0": "column", "2": "row"}


def llama(heads=9, kv_heads=3, seed=0, **changes):
    """By default its heads split unevenly over two ranks, which share a KV head."""
    from transformers import LlamaConfig, LlamaForCausalLM

    options = {"vocab_size": 33, "intermediate_size": 23, "num_hidden_layers": 2}
    options |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 4}
    options |= {"initializer_range": 0.2, "tie_word_embeddings": True, "pad_token_id": 0, **changes}
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(hidden_size=4 * heads, **options))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8))


def batch(seed=0):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def lm_loss(model, ids):
    return model(ids, labels=ids).loss


def run_launched(ranks, size, body, *args, process_group=False, variables=True, **init_options):
    """`ranks.run`, with torchrun's variables, and afterwards no trace of torch.distributed."""
    port = free_port()

    def launched(comm):
        before = dict(os.environ)
        if variables:
            os.environ.update(RANK=str(comm.rank), LOCAL_RANK=str(comm.rank), WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(LOCAL_WORLD_SIZE=str(size))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        os.environ.update(CI="true")  # for which TRL sends no telemetry
        try:
            if process_group:
                dist.init_process_group("gloo" if comm.device.type == "cpu" else "nccl")
            result = body(comm, *args)
            comm.barrier()
            return result
        finally:
            forget_distributed()
            os.environ.clear()
            os.environ.update(before)

    return ranks.run(size, launched, **init_options)


def forget_distributed():
    import sys

    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):
            dist.destroy_process_group()
