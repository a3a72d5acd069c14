// A one-shot all-reduce, the residual's addition and RMSNorm in one kernel.
#include "cuda/peer/kernels.h"
#include "cuda/peer/protocol.cuh"

namespace tpcomm::cuda {
namespace {

struct WarpSums {
  float of[kMaxWarps];
};

// In a fixed order, so that every thread of every rank gets the same bits.
__device__ float sum_over_block(float value) {
  WarpSums& sums = shared<WarpSums>();
  value = sum_over_lanes<kWarpSize>(value);
  if (threadIdx.x % kWarpSize == 0) sums.of[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += sums.of[warp];
  __syncthreads();  // the next row writes `sums` again
  return total;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    all_reduce_rms_norm(const __grid_constant__ DeviceComm comm, const NormOperands operands) {
  const int rows = operands.rows, n = operands.n, packs = operands.row_packs;
  Collective collective(comm);
  collective.announce();

  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    const T* x = static_cast<const T*>(operands.x) + row * n;
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      collective.send_to_all(row * packs + i, load_pack(x, n, i));
    }
  }
  collective.meet(0);

  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    const T* residual = static_cast<const T*>(operands.residual) + row * n;
    T* new_residual = static_cast<T*>(operands.new_residual) + row * n;
    T* normed = static_cast<T*>(operands.normed) + row * n;

    float squares = 0;
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      const Values<T> old = unpack<T>(load_pack(residual, n, i));
      Values<T> total = collective.sum<T>(row * packs + i);
#pragma unroll
      for (int j = 0; j < kPerPack<T>; ++j) total.at[j] += old.at[j];
      const Pack rounded = round_to_pack(total);
      store_pack(new_residual, n, i, rounded);
      total = unpack<T>(rounded);  // the norm is that of the residual as it is stored
#pragma unroll
      for (float value : total.at) squares += value * value;
    }
    const float scale = rsqrtf(sum_over_block(squares) / n + operands.eps);

    // Each thread reads back only what it wrote itself.
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      const Values<T> weight = unpack<T>(load_pack(static_cast<const T*>(operands.weight), n, i));
      Values<T> values = unpack<T>(load_pack(new_residual, n, i));
#pragma unroll
      for (int j = 0; j < kPerPack<T>; ++j) values.at[j] = values.at[j] * scale * weight.at[j];
      store_pack(normed, n, i, round_to_pack(values));
    }
  }
}

}  // namespace

Kernel<NormOperands> rms_norm_kernel(DType dtype) {
  return for_float_type(dtype, [](auto zero) { return &all_reduce_rms_norm<decltype(zero)>; });
}

}  // namespace tpcomm::cuda
