// The weight is cut into a few runs of rows, which are read side by side: one core reads 1.5 times
// as fast from several sequential streams as from one. A tile is a row of each run, and meets a
// group of x's rows in registers. The tiles of a panel share each block of x while it is in L1.
#include "cpu/kernels/matmul.h"

#include "cpu/kernels/streaming.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;

constexpr int kStep = 32;  // elements of a row for each turn of the inner loop: whole cache lines
constexpr int kMaxGroup = kIsa == Isa::kAvx512 ? 8 : 4;  // as many sums as the registers hold
constexpr int kBlockBytes = 16384;
static_assert(kStep % kPair == 0 && kStep <= kPackPadding);

// With so few rows of x that memory is the limit, each run is read strictly in order. That is left
// to the hardware's prefetcher, since prefetching too is a tenth slower on Zen 3. On Zen 4, which
// the bf16 dot product selects, it is faster. The count of runs is odd because streams that lie
// a large power of two apart slow each other down.
struct MemoryBound {
  static constexpr int kRuns = 5, kTiles = 1, kGroup = 2, kBytesAhead = 2048;
};

// With more, the next panel is prefetched at the pace of the arithmetic.
struct ComputeBound {
  static constexpr int kRuns = 3, kTiles = 4, kGroup = kMaxGroup;
};

int64_t padded(int64_t k) { return (k + kStep - 1) / kStep * kStep; }

// bf16 that is multiplied as it is, two to a lane, by an instruction that sums in fp32.
struct PairedBFloat16 {
  std::uint16_t bits;
};

// The vectors of a step.
template <class T>
constexpr int kParts = kStep / (std::is_same_v<T, PairedBFloat16> ? kPair : kLanes);

template <class T>
inline Vec load_part(const T* step, int part) {
  if constexpr (std::is_same_v<T, PairedBFloat16>) {
    return load_raw<Vec>(step + part * kPair);
  } else {
    return load_half(step + part / 2 * kPair, part % 2);
  }
}

template <class T>
inline Vec add_products(Vec sum, Vec weight, Vec x) {
#if defined(TPCOMM_ISA_AVX512)
  if constexpr (std::is_same_v<T, PairedBFloat16>) {
    // In assembly, since this build must also run on processors that lack the instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(x));
    return sum;
  }
#endif
  return sum + weight * x;
}

// How many floats of a packed row stand for its first `at` elements.
template <class T>
constexpr int64_t packed_length(int64_t at) {
  return at / kStep * kParts<T> * kLanes;
}

template <class Body>
void with_element_type(DType dtype, Body&& body) {
#if defined(TPCOMM_ISA_AVX512)
  if (dtype == DType::kBFloat16 && uses_bf16_dot()) return body(PairedBFloat16{});
#endif
  with_float_type(dtype, body);
}

// The rows of x are cut into equal groups, of which this is the count.
int64_t groups_in(int64_t rows) { return (rows + kMaxGroup - 1) / kMaxGroup; }

template <class Body>
void for_each_group(int64_t rows, Body&& body) {
  int64_t first = 0;
  for (int64_t left = groups_in(rows); left > 1; --left) {
    const int64_t count = (rows - first) / left;
    body(first, count);
    first += count;
  }
  body(first, rows - first);
}

// A row's last, partial step, padded with zeros.
template <class T>
struct PaddedStep {
  void fill(const T* source, int64_t count) { std::memcpy(values, source, count * sizeof(T)); }
  T values[kStep] = {};
};

// A group is packed as [step][part][row][lane].
template <class T>
void pack_group(const T* x, int64_t rows, int64_t k, float* packed) {
  const auto pack = [&](const T* step, int64_t row, int64_t at) {
    for (int part = 0; part < kParts<T>; ++part) {
      store(packed + packed_length<T>(at) * rows + (part * rows + row) * kLanes,
            load_part(step, part));
    }
  };
  for (int64_t row = 0; row < rows; ++row, x += k) {
    int64_t at = 0;
    for (; at + kStep <= k; at += kStep) pack(x + at, row, at);
    if (at < k) {
      PaddedStep<T> tail;
      tail.fill(x + at, k - at);
      pack(tail.values, row, at);
    }
  }
}

// Prefetches `distance` bytes past the start of each of a tile's rows, and moves on by `stride`
// bytes for each step.
struct Lookahead {
  int64_t distance, stride;
};

// Adds the products of `length` elements of each weight row to sums[run][row of the group].
template <class T, class Shape, int kGroup>
[[gnu::always_inline]] inline void multiply_tile(const T* const* weights, const float* x,
                                                 int64_t length, bool first, Vec* sums,
                                                 Lookahead ahead) {
  constexpr int kRuns = Shape::kRuns;
  Vec sum[kRuns * kGroup];
#pragma GCC unroll 24
  for (int i = 0; i < kRuns * kGroup; ++i) sum[i] = first ? Vec{} : sums[i];

  for (int64_t at = 0; at < length; at += kStep, ahead.distance += ahead.stride) {
    if constexpr (Shape::kTiles > 1) {
#pragma GCC unroll 8
      for (int run = 0; run < kRuns; ++run) {
        const auto address = reinterpret_cast<std::uintptr_t>(weights[run]) + ahead.distance;
        for (std::size_t line = 0; line < kStep * sizeof(T); line += kCacheLine) {
          prefetch(address + line);
        }
      }
    } else if constexpr (std::is_same_v<T, PairedBFloat16>) {
#pragma GCC unroll 8
      for (int run = 0; run < kRuns; ++run) {
        prefetch(reinterpret_cast<std::uintptr_t>(weights[run] + at) + Shape::kBytesAhead);
      }
    }
#pragma GCC unroll 8
    for (int part = 0; part < kParts<T>; ++part) {
      Vec weight[kRuns];
#pragma GCC unroll 8
      for (int run = 0; run < kRuns; ++run) {
        weight[run] = load_part(weights[run] + at, part);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kGroup; ++row, x += kLanes) {
        const Vec value = load(x);
#pragma GCC unroll 8
        for (int run = 0; run < kRuns; ++run) {
          sum[run * kGroup + row] = add_products<T>(sum[run * kGroup + row], weight[run], value);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRuns * kGroup; ++i) sums[i] = sum[i];
}

// `tiles` weight rows from each of `starts` on, against one packed group.
template <class T, class Shape, int kGroup>
[[gnu::noinline]] void multiply_panel(const Matmul& problem, const int64_t* starts, int64_t tiles,
                                      const float* x, float* out, Lookahead& ahead) {
  constexpr int kRuns = Shape::kRuns, kSums = kRuns * kGroup;
  constexpr int64_t kBlock =
      kBlockBytes / (kGroup * packed_length<T>(kStep) * sizeof(float)) * kStep;
  const int64_t k = problem.k, whole = k / kStep * kStep;
  const int64_t block = Shape::kTiles == 1 ? whole : kBlock;
  const T* weight = static_cast<const T*>(problem.weight);
  Vec sums[Shape::kTiles][kSums];
  const T* rows[kRuns];

  for (int64_t at = 0; at < whole; at += block) {
    const int64_t length = smaller(block, whole - at);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t offset = tile * k + at;
      for (int run = 0; run < kRuns; ++run) rows[run] = weight + starts[run] * k + offset;
      multiply_tile<T, Shape, kGroup>(rows, x + packed_length<T>(at) * kGroup, length, at == 0,
                                      sums[tile],
                                      {ahead.distance - offset * int64_t{sizeof(T)}, ahead.stride});
      ahead.distance += length / kStep * ahead.stride;
    }
  }
  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (whole < k) {
      PaddedStep<T> tails[kRuns];
      for (int run = 0; run < kRuns; ++run) {
        tails[run].fill(weight + (starts[run] + tile) * k + whole, k - whole);
        rows[run] = tails[run].values;
      }
      multiply_tile<T, Shape, kGroup>(rows, x + packed_length<T>(whole) * kGroup, kStep, whole == 0,
                                      sums[tile], {});
    }
    for (int i = 0; i < kSums; ++i) {
      out[i % kGroup * problem.n + starts[i / kGroup] + tile] = sum_lanes(sums[tile][i]);
    }
  }
}

template <class T, class Shape, int kGroup = Shape::kGroup>
auto panel_kernel(int64_t group) -> decltype(&multiply_panel<T, Shape, 1>) {
  if constexpr (kGroup > 1) {
    if (group < kGroup) return panel_kernel<T, Shape, kGroup - 1>(group);
  }
  return &multiply_panel<T, Shape, kGroup>;
}

template <class T, class Shape>
void multiply_runs(const Matmul& problem, int64_t first, int64_t last) {
  const int64_t k = problem.k, length = (last - first + Shape::kRuns - 1) / Shape::kRuns;
  const int64_t distance = Shape::kTiles * k * sizeof(T);
  const int64_t groups = groups_in(problem.rows);
  const int64_t stride = (kStep * sizeof(T) + groups - 1) / groups;
  for (int64_t done = 0; done < length; done += Shape::kTiles) {
    int64_t starts[Shape::kRuns];
    for (int run = 0; run < Shape::kRuns; ++run) {
      // The last runs may overlap the ones before, and then give the same values again.
      starts[run] = smaller(first + run * length, last - length) + done;
    }
    Lookahead ahead{distance, stride};
    for_each_group(problem.rows, [&](int64_t row, int64_t group) {
      panel_kernel<T, Shape>(group)(problem, starts, smaller(Shape::kTiles, length - done),
                                    problem.packed + row * padded(k), problem.out + row * problem.n,
                                    ahead);
    });
  }
}

}  // namespace

template <>
void pack_rows<kIsa>(const Matmul& problem, const void* x) {
  with_element_type(problem.dtype, [&](auto type) {
    const int64_t k = problem.k;
    for_each_group(problem.rows, [&](int64_t first, int64_t count) {
      pack_group(static_cast<const decltype(type)*>(x) + first * k, count, k,
                 problem.packed + first * padded(k));
    });
  });
}

template <>
void multiply_columns<kIsa>(const Matmul& problem, int64_t first, int64_t last) {
  with_element_type(problem.dtype, [&](auto type) {
    using T = decltype(type);
    if (problem.rows <= MemoryBound::kGroup) {
      multiply_runs<T, MemoryBound>(problem, first, last);
    } else {
      multiply_runs<T, ComputeBound>(problem, first, last);
    }
  });
}

}  // namespace tpcomm::cpu
