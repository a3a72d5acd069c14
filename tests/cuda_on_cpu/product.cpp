// All of csrc/cuda and the core that it needs, unchanged, as one unit that compiles quickly.
// clang-format off
#include "core/dtype.cpp"
#include "core/tensor.cpp"
#include "cuda/decode.cpp"
#include "cuda/peers.cpp"
#include "cuda/report.cpp"
#include "cuda/windows.cpp"
#include "cuda/all_reduce.cu"
#include "cuda/attention.cu"
#include "cuda/linear.cu"
#include "cuda/norm_linear.cu"
#include "cuda/rms_norm.cu"
