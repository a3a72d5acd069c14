// The decode kernels, as the host sees them. They use one GPU and no peer. All tensors are
// contiguous, and of the kernel's dtype unless their type says otherwise. Arithmetic is in fp32.
//
// A kernel is right for any block of whole warps, and any grid with no more blocks than it has
// pieces of work. No block waits for another.
#pragma once

#include "cuda/common/matmul.h"

namespace tpcomm::cuda {

template <class Operands>
using DecodeKernel = void (*)(Operands);

// y = rms_norm(x) times the transpose of weight, plus bias. If `gated`, y becomes
// silu(y[:, :n / 2]) * y[:, n / 2:]. Then out = y + residual.
struct NormLinearOperands {
  const void* x;         // [rows, k]
  const void* scale;     // [k]: the norm's weight, or null for no norm
  const void* weight;    // [n, k], in the variant's format
  const void* bias;      // [n], or null
  const void* residual;  // like out, or null
  void* out;             // [rows, n], or [rows, n / 2] if gated
  int rows, n, k;
  float eps;
  bool gated;
};

// A piece of work is a tile of `tile_features` rows of the weight. A warp reads `stretch` elements
// of each at a time, so a block has no use for more than k / stretch warps.
struct NormLinearKernel {
  DecodeKernel<NormLinearOperands> kernel;
  int tile_features, stretch;
};

// An aligned variant needs `scale` to start on a pack too.
NormLinearKernel norm_linear_kernel(const MatmulVariant& variant);

inline constexpr int kElementwiseThreads = 256;  // at most

// The matrix that a quantised weight stands for, rounded once. Both start on a pack.
struct WidenOperands {
  const void* weight;
  void* out;  // [n, groups * 32]
  int n, groups;
  int pieces;  // a warp's work: one group of 32 rows
};
DecodeKernel<WidenOperands> widen_kernel(DType dtype, WeightFormat format);

// out = silu(gate) * up
struct SwigluOperands {
  const void* gate_up;  // [rows, 2, width]
  void* out;            // [rows, width]
  int width, row_packs;
  int pieces;  // a thread's work: one pack of a row
};
DecodeKernel<SwigluOperands> swiglu_kernel(DType dtype);

inline constexpr int kAttentionThreads = 128;  // at most
inline constexpr int kAttentionBlocks = 2;     // that a multiprocessor holds
inline constexpr int kHeadsPerBlock = 4;       // query heads that share one read of the cache
inline constexpr int kSliceLength = 8;         // a lane's share of a head
inline constexpr int kMaxHeadDim = kWarpSize * kSliceLength;

// One slice of one head's softmax over some of the keys, before it is divided by `sum`.
struct alignas(Pack) PartialSoftmax {
  float values[kSliceLength];  // the sum of weight * value, where weight = 2^(score - max)
  float max, sum;              // of the scores, and of the weights
};

struct HeadNorm {
  const void* scale;  // [dim], or null for no norm
  float eps;
};

// Rotates each sequence's new queries and key, stores its key and value at its position, and
// attends to the cache up to there. Query head h reads KV head (h + skipped) / group.
//
// A position outside the cache, which the host cannot see, gives NaN and stores nothing.
struct AttentionOperands {
  const void* qkv;                // [batch, heads + 2 * kv_heads, dim]
  HeadNorm q_norm, k_norm;        // applied before the rotation: both or neither
  const float* rotary;            // [capacity, 2, dim / 2]: cosines, then sines
  const std::int64_t* positions;  // [batch]
  void* cache;                    // [batch, 2, kv_heads, capacity, dim]: keys, then values
  void* out;                      // [batch, heads, dim]
  PartialSoftmax* partials;       // [batch, heads, splits, slices]: scratch
  std::uint32_t* arrivals;        // [batch, heads]: zero before the kernel, and after it
  int batch, heads, kv_heads, group, skipped, capacity;
  int dim;        // even, and at most kMaxHeadDim
  int head_sets;  // into which a group's query heads fall, kHeadsPerBlock to each
  int splits;     // of the keys, at most
};

// A piece of work is one split of the keys, for one set of the query heads of one KV head of one
// sequence. `aligned`: each row of the cache starts on a pack.
DecodeKernel<AttentionOperands> attention_kernel(DType dtype, bool aligned);

}  // namespace tpcomm::cuda
