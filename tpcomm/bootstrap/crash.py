"""Makes an uncaught exception on one rank end the whole job, with its traceback shown first."""

import functools
import sys
import time
from types import TracebackType

from tpcomm.errors import PeerLostError

_CAUSE_FIRST_SECONDS = 0.5


def abort_mpi_at_exit(status: int) -> None:
    """Otherwise this process would wait in MPI_Finalize for ranks that are waiting for it."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)


@functools.cache
def install_hook() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        abort_mpi_at_exit(1)
        # The lost rank closed as it left a `with` block, and has yet to show its own traceback.
        if isinstance(error, PeerLostError):
            time.sleep(_CAUSE_FIRST_SECONDS)
        previous(kind, error, trace)

    sys.excepthook = hook
