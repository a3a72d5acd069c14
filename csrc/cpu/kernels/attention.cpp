// The context is cut into spans, so that a long one keeps every thread busy. A span's keys and
// values are read from memory once, for all the query heads that share them.
#include "cpu/decode.h"
#include "cpu/kernels/attention_block.h"
#include "cpu/parallel.h"
#include "cpu/reduce.h"
#include "cpu/scratch.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;

constexpr int64_t kSpan = 16 * kBlock;  // fixed, so that the result is the same on any threads
constexpr int64_t kBlocksAhead = 2;

// Positions [first, last) of one KV head. Its query heads' results start at index `slot`.
struct Span {
  int64_t sequence, kv_head, first, last, slot;
};

thread_local Scratch span_memory, query_memory, softmax_memory, mixed_memory;

template <class T>
class Attention {
 public:
  explicit Attention(const CachedAttention& op)
      : op_(op), width_((op.dim + kPair - 1) / kPair * kPair) {}

  void run(int threads) {
    int64_t spans_per_head = 0, positions = 0;
    for (int64_t sequence = 0; sequence < op_.batch; ++sequence) {
      spans_per_head += op_.positions[sequence] / kSpan + 1;
      positions += op_.positions[sequence] + 1;
    }
    const int64_t count = spans_per_head * op_.kv_heads;
    Span* spans = span_memory.get<Span>(count);
    queries_ = query_memory.get<float>(op_.batch * op_.heads * width_);
    softmaxes_ = softmax_memory.get<Softmax>(spans_per_head * op_.heads);
    mixed_ = mixed_memory.get<float>(spans_per_head * op_.heads * width_);

    for (int64_t sequence = 0; sequence < op_.batch; ++sequence) append(sequence);
    list_spans(spans);
    parallel_for(count, 2 * positions * op_.heads * op_.dim, threads,
                 [&](int64_t first, int64_t last) {
                   for (int64_t i = first; i < last; ++i) attend(spans[i]);
                 });
    for (int64_t i = 0; i < count; ++i) {
      if (spans[i].first == 0) merge(spans[i]);
    }
  }

 private:
  int64_t first_reader(int64_t kv_head) const {
    return kv_head == 0 ? 0 : smaller(kv_head * op_.group - op_.skipped, op_.heads);
  }
  int64_t readers(int64_t kv_head) const {
    return first_reader(kv_head + 1) - first_reader(kv_head);
  }
  // Heads from kv_heads on are the values.
  T* cached(int64_t sequence, int64_t head, int64_t position) const {
    const int64_t row = (sequence * 2 * op_.kv_heads + head) * op_.capacity + position;
    return static_cast<T*>(op_.cache) + row * op_.dim;
  }

  void list_spans(Span* spans) const {
    for (int64_t sequence = 0, slot = 0; sequence < op_.batch; ++sequence) {
      const int64_t length = op_.positions[sequence] + 1;
      for (int64_t kv_head = 0; kv_head < op_.kv_heads; ++kv_head) {
        for (int64_t first = 0; first < length; first += kSpan, slot += readers(kv_head)) {
          *spans++ = {sequence, kv_head, first, smaller(first + kSpan, length), slot};
        }
      }
    }
  }

  void rotate(const T* x, int64_t position, T* out) const {
    const int64_t half = op_.dim / 2;
    const float* angles = op_.rotary + position * op_.dim;
    for_each_vector(half, [&](int64_t at, int count) {
      const Vec cos = load(angles + at, count), sin = load(angles + half + at, count);
      const Vec low = load(x + at, count), high = load(x + half + at, count);
      store(out + at, low * cos - high * sin, count);
      store(out + half + at, high * cos + low * sin, count);
    });
  }

  // `x`, or its norm in `room`.
  const T* normalized(const T* x, const HeadNorm& norm, T* room) const {
    if (!norm.scale) return x;
    normalize_row<kIsa>(x, norm.scale, norm.eps, room, op_.dim, op_.dtype);
    return room;
  }

  // Fills this sequence's queries, scaled and in pair order, and adds its key and value.
  void append(int64_t sequence) {
    const int64_t dim = op_.dim, position = op_.positions[sequence];
    const T* x = static_cast<const T*>(op_.qkv) + sequence * (op_.heads + 2 * op_.kv_heads) * dim;
    const float scale = 1 / __builtin_sqrtf(dim);
    float* query = queries_ + sequence * op_.heads * width_;
    T normed[kMaxHeadDim], rotated[kMaxHeadDim];
    std::memset(rotated, 0, width_ * sizeof(T));
    for (int64_t head = 0; head < op_.heads; ++head, x += dim) {
      rotate(normalized(x, op_.query_norm, normed), position, rotated);
      for (int64_t at = 0; at < width_; at += kPair, query += kPair) {
        store(query, load_half(rotated + at, 0) * scale);
        store(query + kLanes, load_half(rotated + at, 1) * scale);
      }
    }
    for (int64_t head = 0; head < op_.kv_heads; ++head, x += dim) {
      rotate(normalized(x, op_.key_norm, normed), position, cached(sequence, head, position));
      std::memmove(cached(sequence, op_.kv_heads + head, position), x + op_.kv_heads * dim,
                   dim * sizeof(T));
    }
  }

  // A whole block of rows of `width_`: the cache itself, or a copy that is padded with zeros.
  const T* whole_block(const T* rows, int64_t count, T* padded) const {
    if (count == kBlock && width_ == op_.dim) return rows;
    std::memset(padded, 0, kBlock * width_ * sizeof(T));
    for (int64_t row = 0; row < count; ++row) {
      std::memcpy(padded + row * width_, rows + row * op_.dim, op_.dim * sizeof(T));
    }
    return padded;
  }

  void attend(const Span& span) const {
    const int64_t heads = readers(span.kv_head), width = width_;
    const float* queries =
        queries_ + (span.sequence * op_.heads + first_reader(span.kv_head)) * width;
    Softmax* softmaxes = softmaxes_ + span.slot;
    float* mixed = mixed_ + span.slot * width;
    for (int64_t head = 0; head < heads; ++head) softmaxes[head] = {kMinusInfinity, 0};
    std::memset(mixed, 0, heads * width * sizeof(float));

    const int64_t passes = (heads + kMaxQueries - 1) / kMaxQueries;
    alignas(kCacheLine) T padded[2][kBlock * kMaxHeadDim];
    for (int64_t first = span.first; first < span.last; first += kBlock) {
      const int64_t count = smaller(kBlock, span.last - first);
      const T* keys = cached(span.sequence, span.kv_head, first);
      const T* values = cached(span.sequence, op_.kv_heads + span.kv_head, first);
      const int64_t ahead = smaller(kBlocksAhead * kBlock, op_.positions[span.sequence] - first);
      Block<T> block{
          whole_block(keys, count, padded[0]), whole_block(values, count, padded[1]), count, width,
          {keys + ahead * op_.dim, passes},    {values + ahead * op_.dim, passes}};
      for (int64_t head = 0; head < heads; head += kMaxQueries) {
        attend_to(block, smaller(kMaxQueries, heads - head), queries + head * width,
                  softmaxes + head, mixed + head * width);
      }
    }
  }

  // Joins the results of a KV head's spans, of which `span` is the first.
  void merge(const Span& span) const {
    const int64_t heads = readers(span.kv_head);
    const int64_t end = span.slot + (op_.positions[span.sequence] / kSpan + 1) * heads;
    T* out = static_cast<T*>(op_.out) +
             (span.sequence * op_.heads + first_reader(span.kv_head)) * op_.dim;
    for (int64_t first = span.slot; first < span.slot + heads; ++first, out += op_.dim) {
      float max = kMinusInfinity, total = 0, result[kMaxHeadDim];
      for (int64_t slot = first; slot < end; slot += heads) {
        max = softmaxes_[slot].max > max ? softmaxes_[slot].max : max;
      }
      std::memset(result, 0, width_ * sizeof(float));
      for (int64_t slot = first; slot < end; slot += heads) {
        const float share = exp_lanes(splat(softmaxes_[slot].max - max))[0];
        total += share * softmaxes_[slot].total;
        for (int64_t at = 0; at < width_; at += kPair) {
          const float* pair = mixed_ + slot * width_ + at;
          for (int lane = 0; lane < kLanes; ++lane) {
            result[at + index_in_pair<T>(0, lane)] += share * pair[lane];
            result[at + index_in_pair<T>(1, lane)] += share * pair[kLanes + lane];
          }
        }
      }
      for_each_vector(op_.dim, [&](int64_t at, int count) {
        store(out + at, load(result + at) / total, count);
      });
    }
  }

  const CachedAttention& op_;
  const int64_t width_;  // dim, padded to whole pairs
  float* queries_ = nullptr;
  Softmax* softmaxes_ = nullptr;
  float* mixed_ = nullptr;
};

}  // namespace

template <>
void cached_attention<kIsa>(const CachedAttention& op, int threads) {
  static_assert(kMaxHeadDim % kPair == 0 && kBlock % kLanes == 0);
  with_float_type(op.dtype, [&](auto type) { Attention<decltype(type)>(op).run(threads); });
}

}  // namespace tpcomm::cpu
