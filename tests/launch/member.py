"""A program for launchers to start: it prints its rank, the sum of rank + 1, and its backend."""

import os
import sys
import time
from pathlib import Path

import torch

import tpcomm

if __name__ == "__main__":
    with tpcomm.init(device="cpu", timeout=100) as comm:
        # With a path, the first attempt fails on rank 0 alone, and the others wait to be ended.
        fails = len(sys.argv) > 1 and not Path(sys.argv[1]).exists()
        total = comm.all_reduce_(torch.tensor(comm.rank + 1)).item()
        if fails and comm.rank == 0:
            Path(sys.argv[1]).touch()
            os._exit(1)
        time.sleep(200 * fails)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        os.write(1, f"rank {comm.rank}: {total} on {comm.backend} {restarts}\n".encode())
