// The fused steps of decoding one token. tpcomm/kernels/definitions.py has each in plain torch.
// All memory is contiguous, and of `dtype` unless its type says otherwise. Arithmetic is in fp32.
#pragma once

#include <cstdint>

#include "core/weight.h"
#include "cpu/isa.h"

namespace tpcomm::cpu {

// y = rms_norm(x) times the transpose of weight, plus bias. When `gated`, out is
// silu(y[:, :n / 2]) * y[:, n / 2:]; otherwise y.
struct NormLinear {
  DType dtype;
  std::int64_t rows;  // at most max_dense_rows(dtype), unless the weight is quantised
  const void* x;      // [rows, k]
  const void* scale;  // [k], or null for no norm
  float eps;
  Weight weight;     // [n, k]
  const void* bias;  // [n], or null
  bool gated;
  void* out;
};

template <Isa>
void norm_linear(const NormLinear& op, int threads);

inline constexpr std::int64_t kMaxHeadDim = 512;

// [batch, heads, positions, dim], in which each head is contiguous. Strides count elements.
struct StridedHeads {
  const void* data;
  std::int64_t sequence_stride, head_stride;
};

// One query for each head, against its KV head's positions from 0 to the sequence's `last`.
// Query head h reads KV head (h + skipped) / group. A query that sees no position gives zeros.
struct TokenAttention {
  DType dtype;
  std::int64_t batch, heads, kv_heads, group, skipped;
  std::int64_t dim;  // at most kMaxHeadDim
  float scale;
  StridedHeads queries, keys, values;
  const std::int64_t* last;     // [batch]
  void* out;                    // [batch, heads, dim]
  const std::uint8_t* visible;  // for each sequence and position; null if all are
  std::int64_t visible_stride;  // from one sequence to the next
};

template <Isa>
void token_attention(const TokenAttention& op, int threads);

// x * cos + cat(-x[dim / 2:], x[:dim / 2]) * sin, for one position of each head.
struct Rotation {
  DType dtype;
  std::int64_t batch, heads;
  std::int64_t dim;  // even
  StridedHeads x;
  const void *cos, *sin;      // [dim] for each sequence
  std::int64_t angle_stride;  // from one sequence to the next
  void* out;                  // [batch, heads, dim]
};

template <Isa>
void rotate_heads(const Rotation& op);

struct HeadNorm {
  const void* scale = nullptr;  // [dim], or null for no norm
  float eps = 0;
};

// Normalizes and rotates each sequence's new query and key, stores its key and value at its
// position, and attends to the cache up to there. Query head h reads KV head (h + skipped) / group.
struct CachedAttention {
  DType dtype;
  std::int64_t batch, heads, kv_heads, group, skipped;
  std::int64_t dim;  // even, and at most kMaxHeadDim
  std::int64_t capacity;
  const void* qkv;                // [batch, heads + 2 * kv_heads, dim]
  const std::int64_t* positions;  // [batch], each below capacity
  const float* rotary;            // [capacity, 2, dim / 2]: cosines, then sines
  void* cache;                    // [batch, 2, kv_heads, capacity, dim]: keys, then values
  void* out;                      // [batch, heads, dim]
  HeadNorm query_norm = {}, key_norm = {};
};

template <Isa>
void cached_attention(const CachedAttention& op, int threads);

// Copies the row of each id that this rank holds, and gives zeros for the others.
struct Embedding {
  DType dtype;
  std::int64_t count;
  const std::int64_t* ids;  // [count]
  Weight weight;            // the rows of the ids from first_id on
  std::int64_t first_id, vocabulary;
  void* out;  // [count, the weight's width]
};

}  // namespace tpcomm::cpu
