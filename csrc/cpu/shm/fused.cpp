#include "cpu/shm/fused.h"

#include "core/errors.h"
#include "cpu/matmul.h"
#include "cpu/operands.h"
#include "cpu/shm/steps.h"

namespace tpcomm::shm {
namespace {

// Sums the ranks' partial results into `out`, with the bias and the residual.
class Epilogue {
 public:
  Epilogue(const Tensor& out, const OptionalTensor& bias, const OptionalTensor& residual)
      : out_(out) {
    require_contiguous(out, "out");
    require(is_kernel_float(out.dtype) && out.ndim > 0, "there is no fused kernel for ", out);
    if (bias) require_like(*bias, "bias", out.dtype, out.size(-1));
    if (residual) require_like(*residual, "residual", out.dtype, out.numel());
    bias_ = bias ? bias->bytes() : nullptr;
    residual_ = residual ? residual->bytes() : nullptr;
  }

  const Tensor& out() const { return out_; }

  // Finishes `length` elements of `out`, from element `first` on.
  void apply(cpu::Sources partials, DType dtype, std::size_t first, std::size_t length) const {
    const std::size_t columns = out_.size(-1), item = size_of(out_.dtype);
    for (const std::size_t end = first + length; first < end;) {
      const std::size_t column = first % columns, run = std::min(end - first, columns - column);
      cpu::dispatch([&](auto isa) {
        cpu::sum_and_add<isa.value>(partials, dtype, bias_ ? bias_ + column * item : nullptr,
                                    residual_ ? residual_ + first * item : nullptr,
                                    out_.bytes() + first * item, run, out_.dtype);
      });
      partials.advance(run * size_of(dtype));
      first += run;
    }
  }

 private:
  const Tensor& out_;
  const std::byte *bias_, *residual_;
};

void reduce_and_finish(Team& team, const Tensor& partial, const Epilogue& epilogue) {
  const DType dtype = partial.dtype;
  const bool in_place = partial.data == epilogue.out().data;
  if (!prefers_one_shot(team, partial.nbytes())) {
    all_reduce_steps(team, partial, epilogue.out(), ReduceOp::kSum);
    epilogue.apply(readable(only(epilogue.out().bytes())), dtype, 0, partial.numel());
  } else if (const auto shared = locate(team, partial, partial.nbytes(), in_place);
             shared.count && !in_place) {
    epilogue.apply(readable(shared), dtype, 0, partial.numel());
    team.release_step();
  } else {
    one_shot(
        team, partial, [&](const cpu::Sources& sources, std::size_t offset, std::size_t bytes) {
          epilogue.apply(sources, dtype, elements_in(offset, dtype), elements_in(bytes, dtype));
        });
  }
}

}  // namespace

void linear_all_reduce(Team& team, const Tensor& x, const Weight& weight,
                       const OptionalTensor& bias, const OptionalTensor& residual,
                       const Tensor& out, int threads) {
  const Epilogue epilogue(out, bias, residual);
  require_contiguous(weight.values, "weight");
  require(
      weight.values.ndim == 2 && weight.serves(out.dtype) && weight.out_features() == out.size(-1),
      "weight ", weight.values, " does not give ", out);
  const std::size_t n = weight.out_features(), k = weight.in_features(),
                    rows = n ? out.numel() / n : 0;
  require(rows >= 1 && rows <= cpu::kMaxFewRows, "expected 1 to ", cpu::kMaxFewRows, " rows");
  require_like(x, "x", out.dtype, rows * k);
  cpu::require_threads(threads);

  team.collective(Call(Kind::kLinearAllReduce).on(out), [&] {
    const std::size_t panels_per_slot = kSlotBytes / sizeof(float) / rows / kPanelRows;
    for_each_chunk(n, panels_per_slot * kPanelRows, [&](std::size_t column, std::size_t columns) {
      cpu::matmul_f32(x.data, weight, column, columns, reinterpret_cast<float*>(team.next_slot()),
                      out.dtype, rows, threads);
      team.step();
      cpu::Sources partials;
      for (int rank = 0; rank < team.size(); ++rank) partials.add(team.slot(rank));
      for (std::size_t row = 0; row < rows; ++row) {
        epilogue.apply(partials, DType::kFloat32, row * n + column, columns);
        partials.advance(columns * sizeof(float));
      }
    });
  });
}

void all_reduce_add(Team& team, const Tensor& partial, const OptionalTensor& bias,
                    const OptionalTensor& residual, const Tensor& out) {
  const Epilogue epilogue(out, bias, residual);
  require_like(partial, "partial", out.dtype, out.numel());
  team.collective(Call(Kind::kLinearAllReduce).on(out).with(ReduceOp::kSum),
                  [&] { reduce_and_finish(team, partial, epilogue); });
}

void all_reduce_rms_norm(Team& team, const Tensor& x, const Tensor& residual, const Tensor& weight,
                         float eps, const Tensor& normed, const Tensor& summed) {
  const Epilogue epilogue(summed, std::nullopt, residual);
  require_like(x, "x", summed.dtype, summed.numel());
  require_like(normed, "normed", summed.dtype, summed.numel());
  require_like(weight, "weight", summed.dtype, summed.size(-1));
  team.collective(Call(Kind::kAllReduceRmsNorm).on(summed),
                  [&] { reduce_and_finish(team, x, epilogue); });
  for (std::size_t offset = 0; offset < summed.nbytes(); offset += weight.nbytes()) {
    cpu::dispatch([&](auto isa) {
      cpu::normalize_row<isa.value>(summed.bytes() + offset, weight.data, eps,
                                    normed.bytes() + offset, weight.numel(), summed.dtype);
    });
  }
}

}  // namespace tpcomm::shm
