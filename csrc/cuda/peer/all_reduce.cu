// Sum and average. All algorithms add in rank order and round once, so their results are equal.
#include "cuda/peer/kernels.h"
#include "cuda/peer/protocol.cuh"

namespace tpcomm::cuda {
namespace {

__device__ int first_pack() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ int pack_stride() { return gridDim.x * blockDim.x; }

template <class T>
__device__ Pack reduce(Collective& collective, const DeviceComm& comm, bool average, int index) {
  Values<T> total = collective.sum<T>(index);
  if (average) {
#pragma unroll
    for (float& value : total.at) value /= comm.size;
  }
  return round_to_pack(total);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    one_shot(const __grid_constant__ DeviceComm comm, const ReduceOperands operands) {
  const T* src = static_cast<const T*>(operands.src);
  T* dst = static_cast<T*>(operands.dst);
  Collective collective(comm);
  collective.announce();

  for (int i = first_pack(); i < operands.packs; i += pack_stride()) {
    collective.send_to_all(i, load_pack(src, operands.count, i));
  }
  collective.meet(0);
  for (int i = first_pack(); i < operands.packs; i += pack_stride()) {
    store_pack(dst, operands.count, i, reduce<T>(collective, comm, operands.average, i));
  }
}

// `store(turn, load(turn))` for each turn from 0 to `ranks` - 1. A store might alias the next load,
// so a plain loop would keep only one load in flight.
template <class Load, class Store>
__device__ void copy_for_each_rank(int ranks, Load load, Store store) {
  Pack packs[kMaxRanks] = {};
#pragma unroll
  for (int turn = 0; turn < kMaxRanks; ++turn) {
    if (turn < ranks) packs[turn] = load(turn);
  }
#pragma unroll
  for (int turn = 0; turn < kMaxRanks; ++turn) {
    if (turn < ranks) store(turn, packs[turn]);
  }
}

// The last slices may reach past the tensor's end, where loads give zero and stores do nothing.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    two_shot(const __grid_constant__ DeviceComm comm, const ReduceOperands operands) {
  const T* src = static_cast<const T*>(operands.src);
  T* dst = static_cast<T*>(operands.dst);
  const int slice = operands.packs;
  Collective collective(comm);
  collective.announce();

  for (int i = first_pack(); i < slice; i += pack_stride()) {
    const auto owner = [&](int turn) { return collective.peer_after(turn + 1); };
    copy_for_each_rank(
        comm.size,
        [&](int turn) { return load_pack(src, operands.count, owner(turn) * slice + i); },
        [&](int turn, const Pack& pack) { collective.send(owner(turn), i, pack); });
  }
  collective.meet(0);
  for (int i = first_pack(); i < slice; i += pack_stride()) {
    collective.send_to_all(slice + i, reduce<T>(collective, comm, operands.average, i));
  }
  collective.meet(1);
  for (int i = first_pack(); i < slice; i += pack_stride()) {
    copy_for_each_rank(
        comm.size, [&](int owner) { return collective.receive(owner, slice + i); },
        [&](int owner, const Pack& pack) {
          store_pack(dst, operands.count, owner * slice + i, pack);
        });
  }
}

}  // namespace

Kernel<ReduceOperands> one_shot_kernel(DType dtype) {
  return for_float_type(dtype, [](auto zero) { return &one_shot<decltype(zero)>; });
}

Kernel<ReduceOperands> two_shot_kernel(DType dtype) {
  return for_float_type(dtype, [](auto zero) { return &two_shot<decltype(zero)>; });
}

}  // namespace tpcomm::cuda
