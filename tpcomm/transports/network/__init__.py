"""gloo and MPI, alone or between hosts that each use shared memory."""
