// Launches the decode kernels: checks their tensors, and picks a kernel and a grid.
#pragma once

#include "core/decode_shapes.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/decode_kernels.h"

namespace tpcomm::cuda {

// What a grid is sized to fill.
struct DeviceSize {
  int multiprocessors;
  int threads;  // on each, and so at most in one block
};
DeviceSize size_of_device(int device);

// The RMS norms of each query head and each key head.
struct HeadNorms {
  Tensor q_scale, k_scale;
  float q_eps, k_eps;
};

// Memory that attention needs beside its operands. No other launch may use it at the same time.
struct AttentionWorkspace {
  Tensor scratch;   // `DecodeKernels::scratch_bytes` bytes, of any content
  Tensor arrivals;  // an int32 for each query head of the batch: zero, and left at zero
};

// Holds no memory and no state, so any thread may launch on any stream, or capture.
//
// A launch returns false, having done nothing, for tensors that are valid but that it has no kernel
// for: strided ones, mixed dtypes or devices, and sizes beyond the kernels' limits.
class DecodeKernels {
 public:
  // Throws CommError if the kernels cannot be loaded on `device`.
  DecodeKernels(int device, const DeviceSize& size);

  int device() const { return device_; }
  std::int64_t scratch_bytes() const;

  // If not, a `Queue` that asks for an early launch gets an ordinary one.
  bool launches_early() const { return launches_early_; }

  bool norm_linear(const Tensor& x, const std::optional<Tensor>& scale, float eps,
                   const Weight& weight, const std::optional<Tensor>& bias, bool gated,
                   const std::optional<Tensor>& residual, const Tensor& out, Queue queue) const;

  bool cached_attention(const Tensor& qkv, const Tensor& cache, const Tensor& rotary,
                        const Tensor& positions, const QueryHeads& heads,
                        const std::optional<HeadNorms>& norms, const AttentionWorkspace& workspace,
                        const Tensor& out, Queue queue) const;

  // These two are never launched early.
  bool widen(const Weight& weight, const Tensor& out, Queue queue) const;
  bool swiglu(const Tensor& gate_up, const Tensor& out, Queue queue) const;

 private:
  template <class... Tensors>
  bool are_contiguous(DType dtype, const Tensors&... tensors) const;

  template <class Operands>
  void launch(DecodeKernel<Operands> kernel, int blocks, int threads, const Operands& operands,
              Queue queue) const;

  template <class Operands>
  void launch_elementwise(DecodeKernel<Operands> kernel, int threads_per_piece,
                          const Operands& operands, cudaStream_t stream) const;

  bool holds(const Weight& weight, DType dtype) const;

  int device_;
  DeviceSize size_;
  bool launches_early_;
};

}  // namespace tpcomm::cuda
