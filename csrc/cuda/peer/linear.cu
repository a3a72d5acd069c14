// x @ weight.T summed over the ranks, plus bias and residual, in one kernel.
//
// A block sends each tile's fp32 sums as soon as it has them, so they travel while it streams the
// next tile's weights, and it meets its peers once. Only `k` may differ between ranks.
#include "cuda/common/tiles.cuh"
#include "cuda/peer/kernels.h"
#include "cuda/peer/protocol.cuh"

namespace tpcomm::cuda {
namespace {

constexpr int kFloats = kPerPack<float>;

// A slot is laid out as [tile][row][feature].
template <class Tile>
__device__ void send_tile(const Collective& collective, const Tile& tile, int index, int rows) {
  WarpTiles<Tile>& tiles = shared<WarpTiles<Tile>>();
  __syncthreads();  // the last tile has been read; here, its readers delay no warp's loads
  tile.store(tiles.of[threadIdx.x / kWarpSize], rows);
  __syncthreads();
  const int packs = rows * Tile::kFeatures / kFloats;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    Values<float> total{};
#pragma unroll 4
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      const Values<float> part = unpack<float>(reinterpret_cast<const Pack*>(tiles.of[warp])[i]);
#pragma unroll
      for (int j = 0; j < kFloats; ++j) total.at[j] += part.at[j];
    }
    collective.send_to_all(index * packs + i, round_to_pack(total));
  }
}

template <class Tile>
__device__ void write_output(Collective& collective, const LinearOperands& operands) {
  const int rows = operands.rows, n = operands.n;
  using T = typename Tile::Element;
  const T* bias = static_cast<const T*>(operands.bias);
  const T* residual = static_cast<const T*>(operands.residual);
  constexpr int kRowPacks = Tile::kFeatures / kFloats;
  const int packs = rows * kRowPacks;

  // `item` runs over the packs of all this block's tiles.
  for (int item = threadIdx.x;; item += blockDim.x) {
    const int tile = blockIdx.x + item / packs * gridDim.x, i = item % packs;
    if (tile >= operands.tiles) return;
    const int row = i / kRowPacks, feature = tile * Tile::kFeatures + i % kRowPacks * kFloats;
    T biases[kFloats] = {}, residuals[kFloats] = {};
#pragma unroll
    for (int j = 0; j < kFloats; ++j) {
      if (bias && feature + j < n) biases[j] = bias[feature + j];
      if (residual && feature + j < n) residuals[j] = residual[row * n + feature + j];
    }
    const Values<float> total = collective.sum<float>(tile * packs + i);
    T* out = static_cast<T*>(operands.out) + row * n + feature;
#pragma unroll
    for (int j = 0; j < kFloats; ++j) {
      if (feature + j < n) narrow(total.at[j] + widen(biases[j]) + widen(residuals[j]), out[j]);
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(kMaxThreads, 1)
    linear_all_reduce(const __grid_constant__ DeviceComm comm,
                      const __grid_constant__ LinearOperands operands) {
  using T = typename Tile::Element;
  const int first_of_block = blockIdx.x * Tile::kFeatures;
  TileReader<Tile> reader{static_cast<const T*>(operands.x),
                          operands.weight,
                          operands.rows,
                          operands.n,
                          operands.k,
                          first_of_block,
                          0};

  TileWalk<Tile> walk(reader);
  Collective collective(comm);
  walk.run(reader, gridDim.x * Tile::kFeatures, operands.n,
           [&](const Tile& tile, int first_feature) {
             // Announced no sooner, so that loading the call counter overlaps the first tile's
             // work.
             if (first_feature == first_of_block) collective.announce();
             send_tile(collective, tile, first_feature / Tile::kFeatures, operands.rows);
           });
  collective.meet(0);
  write_output<Tile>(collective, operands);
}

}  // namespace

LinearKernel linear_kernel(const MatmulVariant& variant) {
  return for_tile(variant, [](auto tile) {
    using Tile = decltype(tile);
    return LinearKernel{&linear_all_reduce<Tile>, Tile::kFeatures};
  });
}

}  // namespace tpcomm::cuda
