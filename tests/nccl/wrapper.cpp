// The wrapper's sources as one unit, which compiles in half the time.
#include "core/call.cpp"
#include "core/dtype.cpp"
#include "core/tensor.cpp"
#include "nccl/api.cpp"
#include "nccl/comm.cpp"
#include "nccl/device.cpp"
#include "nccl/watchdog.cpp"
