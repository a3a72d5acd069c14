from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.nccl.pools import gpu_ranks
from tpcomm.bootstrap import host


def _in_group(body, folder, hosts=None, backend="tpcomm"):
    def task(comm):
        store = dist.FileStore(str(folder / f"store-{backend}"), comm.size)
        place = {"store": store, "rank": comm.rank, "world_size": comm.size}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            if hosts is not None:
                patch.setattr(host, "machine_id", lambda: hosts[comm.rank])
            dist.init_process_group(backend, timeout=timedelta(seconds=60), **place)
            try:
                return body(comm.rank)
            finally:
                dist.destroy_process_group()

    return task


@pytest.fixture
def on_backend(ranks, tmp_path):
    """Each rank's `body(rank)`, inside `init_process_group("tpcomm")`.

    `hosts` has a letter for each rank: those with different letters share no memory.
    """
    return lambda size, body, hosts=None: ranks.run(size, _in_group(body, tmp_path, hosts))


@pytest.fixture
def on_gpus(tmp_path):
    """The same, with each rank's GPU as its current device."""
    return lambda size, body, backend="tpcomm": gpu_ranks.run(
        size, _in_group(body, tmp_path, None, backend)
    )
