"""The little of MPI that start-up needs, with deadlines."""

import faulthandler
import importlib
import json
import sys
from typing import Any

from tpcomm.bootstrap.deadline import Deadline
from tpcomm.errors import CommTimeoutError

_MESSAGE_BYTES = 2048


def world(timeout: float) -> Any:
    """MPI_COMM_WORLD. The first call starts MPI. Raises ImportError if MPI cannot be used."""
    if "mpi4py.MPI" not in sys.modules:
        # MPI_Init cannot be interrupted. This ends the process, and with it the job.
        faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        try:
            _wait_for_all_ranks_to_start_mpi()
        finally:
            faulthandler.cancel_dump_traceback_later()
    if not is_running():  # any call would abort the process
        raise ImportError(
            "MPI is not running: with mpi4py.rc.initialize = False, call MPI.Init_thread() first"
        )
    return sys.modules["mpi4py.MPI"].COMM_WORLD


def is_running() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def _wait_for_all_ranks_to_start_mpi() -> None:
    """After a timeout, its name in faulthandler's traceback is all that explains the exit."""
    try:
        importlib.import_module("mpi4py.MPI")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "MPI start-up needs mpi4py: pip install 'tpcomm[mpi]'", name="mpi4py"
        ) from None
    except RuntimeError as error:
        raise ImportError(f"mpi4py found no MPI library: {str(error).splitlines()[0]}") from None


def finish() -> None:
    """Collective. Stop MPI, if it was started, in a process that will skip its exit handlers."""
    if is_running():
        sys.modules["mpi4py.MPI"].Finalize()


def gather_at_root(value: Any, timeout: float) -> list[Any] | None:
    """Every rank's JSON `value` on rank 0, and None elsewhere."""
    comm = world(timeout)
    texts = bytearray(_MESSAGE_BYTES * comm.size) if comm.rank == 0 else None
    text = _padded(value)
    _wait(comm.Igather(text, texts), timeout, text, texts)
    if texts is None:
        return None
    return [json.loads(texts[at : at + len(text)]) for at in range(0, len(texts), len(text))]


def broadcast(value: Any, timeout: float) -> Any:
    """Rank 0's JSON `value`."""
    text = _padded(value)
    _wait(world(timeout).Ibcast(text), timeout, text)
    return json.loads(text)


def _padded(value: Any) -> bytearray:
    return bytearray(json.dumps(value).encode().ljust(_MESSAGE_BYTES))


_in_flight: dict[int, tuple] = {}  # MPI cannot cancel a collective, so its buffers must live on


def _wait(request: Any, timeout: float, *buffers: bytearray | None) -> None:
    _in_flight[id(request)] = (request, buffers)
    # Each test moves the operation on by one step only.
    if not any(request.Test() for _ in Deadline(timeout).polls() for _ in range(16)):
        raise CommTimeoutError(
            f"start-up over MPI: not all ranks called tpcomm.init in {timeout:g} s, "
            "or MPI cannot reach them"
        )
    del _in_flight[id(request)]
