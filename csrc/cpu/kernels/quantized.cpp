// A vector of the weight holds four integers of each of several rows, one row to a lane. Four
// activations are broadcast against it, so a lane sums its own row's group and no sum crosses
// lanes. A strip is the part of a panel that one vector spans, and a tile is several strips against
// several rows of x. As in matmul.cpp, a tile's panels come from runs that are read side by side.
#include "cpu/kernels/quantized.h"

#include "cpu/kernels/streaming.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));
using LaneBytes = std::int8_t __attribute__((vector_size(kLanes)));

constexpr int kStrips = kPanelRows / kLanes;  // of a panel
constexpr int kQuads = kGroupLength / 4;
constexpr int kQuadBytes = 4 * kPanelRows;

constexpr int offset_of(WeightFormat format) { return format == WeightFormat::kInt4 ? 8 : 128; }

// The ways to add to each lane the four products of the weight's unsigned bytes and x's signed
// ones. `start` and `finish` enclose a group's quads, and take out the weight's offset.

struct ByteByByte {
  static Ints start(Ints excess) { return excess; }
  static Ints add(Ints sum, Bits weight, Ints x) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) {
      sum += (Ints)(weight >> shift & 0xff) * static_cast<std::int8_t>(x[0] >> shift);
    }
    return sum;
  }
  static Ints finish(Ints sum, Ints) { return sum; }
};

#if defined(TPCOMM_ISA_AVX512)
struct Vnni : ByteByByte {
  // In assembly, since this build must also run on processors that lack the instruction.
  static Ints add(Ints sum, Bits weight, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(x));
    return sum;
  }
};

inline Shorts pair_sums(Bits unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
inline Ints widened_sums(Shorts pairs) {
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
inline Bits magnitudes(Bits bytes) { return (Bits)_mm512_abs_epi8((__m512i)bytes); }
inline Ints times_signs(Ints x, Bits bytes) {
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)bytes);
  return (Ints)_mm512_mask_sub_epi8((__m512i)x, negative, __m512i{}, (__m512i)x);
}
#elif defined(TPCOMM_ISA_AVX2)
inline Shorts pair_sums(Bits unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
inline Ints widened_sums(Shorts pairs) {
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
inline Bits magnitudes(Bits bytes) { return (Bits)_mm256_abs_epi8((__m256i)bytes); }
inline Ints times_signs(Ints x, Bits bytes) {
  return (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)bytes);
}
#endif

#if !defined(TPCOMM_ISA_PORTABLE)
// A group's sums stay in 16 bits: 16 products of at most 15 * 127 fit.
struct NibblePairs {
  static Ints start(Ints) { return Ints{}; }
  static Ints add(Ints sum, Bits weight, Ints x) {
    return (Ints)((Shorts)sum + pair_sums(weight, x));
  }
  static Ints finish(Ints sum, Ints excess) { return widened_sums((Shorts)sum) + excess; }
};

// Two products of 255 * 127 would not fit, so the weight loses its offset and gives x its signs.
struct BytePairs {
  static Ints start(Ints) { return Ints{}; }
  static Ints add(Ints sum, Bits weight, Ints x) {
    const Bits centred = weight ^ 0x80808080;
    return sum + widened_sums(pair_sums(magnitudes(centred), times_signs(x, centred)));
  }
  static Ints finish(Ints sum, Ints) { return sum; }
};
#endif

// The integers of features [4 * quad, 4 * quad + 4) of a group, for the rows of a strip.
template <WeightFormat kFormat>
[[gnu::always_inline]] inline Bits load_quad(const std::byte* strip, int quad) {
  if constexpr (kFormat == WeightFormat::kInt8) return load_raw<Bits>(strip + quad * kQuadBytes);
  const Bits both = load_raw<Bits>(strip + quad / 2 * kQuadBytes);
  return (quad % 2 ? both >> 4 : both) & 0x0f0f0f0f;
}

// Which four activations meet them. An int4 byte holds features i and i + 16, as GGML's does.
template <WeightFormat kFormat>
constexpr int first_feature(int quad) {
  return kFormat == WeightFormat::kInt8 ? 4 * quad : quad / 2 * 4 + quad % 2 * 16;
}

// kRows rows of x, from `row` on, against the panels that `indices` lists.
template <WeightFormat kFormat, class Dot, int kPanels, int kRows>
[[gnu::noinline]] void multiply_tile(const QuantizedMatmul& problem, const int64_t* indices,
                                     int64_t row) {
  constexpr int kWidth = kPanels * kStrips, kBytes = group_bytes(kFormat) * kPanelRows;
  constexpr int kScalesAt = kBytes - kPanelRows * sizeof(Float16);
  const int64_t groups = problem.groups;
  const std::byte* panels[kPanels];
  for (int i = 0; i < kPanels; ++i) panels[i] = problem.panels + indices[i] * groups * kBytes;
  const ActivationGroup* x = problem.x + row * groups;
  Vec sums[kWidth][kRows] = {};

  for (int64_t group = 0; group < groups; ++group, ++x) {
    Ints dots[kWidth][kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) dots[s][r] = Dot::start(Ints{} + x[r * groups].excess);
    }
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits weights[kWidth];
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) {
        const std::byte* strip = panels[s / kStrips] + group * kBytes + s % kStrips * sizeof(Bits);
        weights[s] = load_quad<kFormat>(strip, quad);
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const std::int8_t* four = x[r * groups].values + first_feature<kFormat>(quad);
        const Ints values = Ints{} + load_raw<std::int32_t>(four);
#pragma GCC unroll 8
        for (int s = 0; s < kWidth; ++s) dots[s][r] = Dot::add(dots[s][r], weights[s], values);
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < kWidth; ++s) {
      const std::byte* scales = panels[s / kStrips] + group * kBytes + kScalesAt;
      const Vec scale = load(reinterpret_cast<const Float16*>(scales) + s % kStrips * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Ints dot = Dot::finish(dots[s][r], Ints{} + x[r * groups].excess);
        sums[s][r] += __builtin_convertvector(dot, Vec) * (scale * x[r * groups].scale);
      }
    }
  }
#pragma GCC unroll 8
  for (int s = 0; s < kWidth; ++s) {
    float* out = problem.out + indices[s / kStrips] * kPanelRows + s % kStrips * kLanes;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) store(out + (row + r) * problem.out_stride, sums[s][r]);
  }
}

template <WeightFormat kFormat, class Dot, int kPanels, int kRows>
auto tile_kernel(int64_t rows) -> decltype(&multiply_tile<kFormat, Dot, kPanels, 1>) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_kernel<kFormat, Dot, kPanels, kRows - 1>(rows);
  }
  return &multiply_tile<kFormat, Dot, kPanels, kRows>;
}

template <WeightFormat kFormat, class Dot, int kRuns, int kMaxRows>
void multiply_runs(const QuantizedMatmul& problem, int64_t first, int64_t last) {
  const int64_t length = (last - first + kRuns - 1) / kRuns;
  const int64_t tiles = (problem.rows + kMaxRows - 1) / kMaxRows;
  for (int64_t done = 0; done < length; ++done) {
    int64_t indices[kRuns];
    for (int run = 0; run < kRuns; ++run) {
      // The last runs may overlap the ones before, and then give the same values again.
      indices[run] = smaller(first + run * length, last - length) + done;
    }
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = (problem.rows - row) / (tiles - tile);
      tile_kernel<kFormat, Dot, kRuns, kMaxRows>(rows)(problem, indices, row);
      row += rows;
    }
  }
}

template <WeightFormat kFormat, class Dot>
void multiply(const QuantizedMatmul& problem, int64_t first, int64_t last) {
  // One row is limited by memory, and wants several streams. More rows want full registers.
  constexpr int kStreams = kIsa == Isa::kPortable ? 1 : 3;
  constexpr int kPanels = kIsa == Isa::kAvx512 ? 2 : 1;
  constexpr int kRows = kIsa == Isa::kAvx512 ? 6 : kIsa == Isa::kAvx2 ? 4 : 2;
  if (problem.rows == 1) return multiply_runs<kFormat, Dot, kStreams, 1>(problem, first, last);
  multiply_runs<kFormat, Dot, kPanels, kRows>(problem, first, last);
}

template <class ForInt8, class ForInt4>
void multiply_format(const QuantizedMatmul& problem, int64_t first, int64_t last) {
  if (problem.format == WeightFormat::kInt8) {
    multiply<WeightFormat::kInt8, ForInt8>(problem, first, last);
  } else {
    multiply<WeightFormat::kInt4, ForInt4>(problem, first, last);
  }
}

inline std::uint32_t largest_lane(Bits bits) {
#if defined(TPCOMM_ISA_AVX512)
  return _mm512_reduce_max_epu32((__m512i)bits);
#else
  std::uint32_t largest = bits[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = bits[lane] > largest ? bits[lane] : largest;
  return largest;
#endif
}

template <class T>
void quantize_group(const T* x, int offset, ActivationGroup& group) {
  constexpr int kParts = kGroupLength / kLanes;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer, rounded to nearest even
  Vec parts[kParts];
  Bits top{};  // the bits of magnitudes order as those do, with infinity and NaN above all
  for (int part = 0; part < kParts; ++part) {
    parts[part] = load(x + part * kLanes);
    const Bits magnitude = (Bits)parts[part] & 0x7fffffff;
    top = magnitude > top ? magnitude : top;
  }
  const std::uint32_t bits = largest_lane(top);
  const float largest = load_raw<float>(&bits);
  const bool finite = bits < 0x7f800000, usable = finite && largest > 1e-35f;
  Vec total{};
  for (int part = 0; part < kParts; ++part) {
    const Vec rounded = usable ? parts[part] * (127 / largest) + kRounder - kRounder : Vec{};
    const Ints integers = __builtin_convertvector(rounded, Ints);
    store_raw(group.values + part * kLanes, __builtin_convertvector(integers, LaneBytes));
    total += rounded;
  }
  group.scale = finite ? largest / 127 : __builtin_nanf("");
  group.excess = -offset * static_cast<std::int32_t>(sum_lanes(total));
}

}  // namespace

template <>
void quantize_rows<kIsa>(const QuantizedMatmul& problem, const void* x, DType dtype, int64_t first,
                         int64_t last) {
  with_float_type(dtype, [&](auto type) {
    const auto* values = static_cast<const decltype(type)*>(x);
    for (int64_t i = first * problem.groups; i < last * problem.groups; ++i) {
      quantize_group(values + i * kGroupLength, offset_of(problem.format), problem.x[i]);
    }
  });
}

template <>
void multiply_panels<kIsa>(const QuantizedMatmul& problem, int64_t first, int64_t last) {
#if defined(TPCOMM_ISA_PORTABLE)
  multiply_format<ByteByByte, ByteByByte>(problem, first, last);
#else
#if defined(TPCOMM_ISA_AVX512)
  if (uses_vnni()) return multiply_format<Vnni, Vnni>(problem, first, last);
#endif
  multiply_format<BytePairs, NibblePairs>(problem, first, last);
#endif
}

template <>
void dequantize_row<kIsa>(const Weight& weight, int64_t row, void* out, DType dtype) {
  const bool in_panel = row < weight.out_features() / kPanelRows * kPanelRows;
  const int64_t width = in_panel ? kPanelRows : 1, lane = row % width;
  const int64_t bytes = group_bytes(weight.format), integer_bytes = bytes - sizeof(Float16);
  const auto* group =
      static_cast<const std::uint8_t*>(weight.values.data) + (row - lane) * weight.values.shape[1];
  for (int64_t at = 0; at < weight.in_features(); at += kGroupLength, group += bytes * width) {
    const auto half = load_raw<Float16>(group + integer_bytes * width + lane * sizeof(Float16));
    const float scale = load(&half, 1)[0];
    float values[kGroupLength];
    for (int i = 0; i < kGroupLength; ++i) {
      const int index = i % integer_bytes, byte = group[(index / 4 * width + lane) * 4 + index % 4];
      const int nibble = i < integer_bytes ? byte & 15 : byte >> 4;
      const int integer = weight.format == WeightFormat::kInt8 ? byte : nibble;
      values[i] = (integer - offset_of(weight.format)) * scale;
    }
    with_float_type(dtype, [&](auto type) {
      for (int i = 0; i < kGroupLength; i += kLanes) {
        store(static_cast<decltype(type)*>(out) + at + i, load(values + i));
      }
    });
  }
}

}  // namespace tpcomm::cpu
