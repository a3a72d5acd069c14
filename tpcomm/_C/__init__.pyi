from . import calls as calls
from . import cuda as cuda
from . import kernels as kernels
from . import lean as lean
from . import nccl as nccl
from . import replay as replay
from . import shm as shm

def running_seconds() -> float:
    """A monotonic clock for deadlines, which leaves out a stop of this process. It keeps true
    time only while it is read at least every 0.25 s."""

def fail_at_exit() -> None:
    """If this process is going to exit with status 0, make that 1."""

def require_memory(x: object, /) -> None:
    """Raise `ValueError` if the tensor reaches past its storage."""

def cpu_isa() -> str: ...
def select_cpu_isa(name: str) -> None: ...
def supported_cpu_isas() -> list[str]: ...
def is_contiguous_on(x: object, gpu: int | None, /) -> bool:
    """A contiguous, real, reducible tensor that is no subclass and needs no gradient, on the GPU
    of that index, or for None on the CPU."""
