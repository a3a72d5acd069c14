// The peer kernels, as the host sees them. All tensors are contiguous. A kernel is right for any
// grid, and any block of whole warps, that the ranks share. All but `two_shot_kernel` can take one
// trip, and then need as many mailboxes as they would packs of a slot.
#pragma once

#include "cuda/common/matmul.h"
#include "cuda/peer/layout.h"

namespace tpcomm::cuda {

template <class Operands>
using Kernel = void (*)(DeviceComm, Operands);

struct ReduceOperands {
  const void* src;
  void* dst;
  int count;  // of elements
  int packs;  // that go to each peer: the whole tensor in one shot, a slice of it in two
  bool average;
};

// Every rank sends everything to every peer. Needs `packs` of a slot.
Kernel<ReduceOperands> one_shot_kernel(DType dtype);

// Every rank reduces one slice and sends the result to the others. Needs 2 * `packs` of a slot.
Kernel<ReduceOperands> two_shot_kernel(DType dtype);

struct LinearOperands {
  const void *x, *weight, *bias, *residual;  // the last two may be null
  void* out;
  int rows, n, k, tiles;
};

// A block computes a tile of output features at a time, and must have one. A slot holds all tiles
// in fp32.
struct LinearKernel {
  Kernel<LinearOperands> kernel;
  int tile_features;
};
LinearKernel linear_kernel(const MatmulVariant& variant);

struct NormOperands {
  const void *x, *residual, *weight;
  void *normed, *new_residual;
  float eps;
  int rows, n, row_packs;
};

// A block takes a row at a time. Needs rows * `row_packs` of a slot.
Kernel<NormOperands> rms_norm_kernel(DType dtype);

}  // namespace tpcomm::cuda
