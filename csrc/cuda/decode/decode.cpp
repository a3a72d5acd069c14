#include "cuda/decode/decode.h"

#include "cuda/common/grid.h"
#include "cuda/tuning.h"

namespace tpcomm::cuda {
namespace {

using std::int64_t;

const void* data_or_null(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->data : nullptr;
}

// Of a contiguous tensor with at least one dimension.
bool rows_start_on_packs(const Tensor& tensor) {
  return starts_on_pack(tensor.data) && tensor.size(-1) * size_of(tensor.dtype) % sizeof(Pack) == 0;
}

void require_apart_from(const Tensor& written,
                        std::initializer_list<std::optional<Tensor>> others) {
  for (const auto& other : others) {
    if (other) require_apart(written, *other);
  }
}

}  // namespace

DeviceSize size_of_device(int device) {
  const int threads = device_attribute(cudaDevAttrMaxThreadsPerBlock, device);
  return {device_attribute(cudaDevAttrMultiProcessorCount, device), std::min(threads, kMaxThreads)};
}

DecodeKernels::DecodeKernels(int device, const DeviceSize& size) : device_(device), size_(size) {
  require(size.multiprocessors >= 1 && size.multiprocessors <= 4096,
          "multiprocessors must be from 1 to 4096");
  require_whole_warps(size.threads);
  const DeviceScope scope(device_);
  for_each_matmul_variant(
      [](const MatmulVariant& variant) { load_kernel(norm_linear_kernel(variant).kernel); });
  for (DType dtype : kKernelFloats) {
    for (bool aligned : {false, true}) load_kernel(attention_kernel(dtype, aligned));
    for (WeightFormat format : kQuantizedFormats) load_kernel(widen_kernel(dtype, format));
    load_kernel(swiglu_kernel(dtype));
  }
  launches_early_ = supports_early_launch(attention_kernel(DType::kFloat32, true));
}

// Keys are split only until the pieces fill the GPU once.
int64_t DecodeKernels::scratch_bytes() const {
  const int64_t pieces = size_.multiprocessors * kAttentionBlocks;
  return pieces * kHeadsPerBlock * (kMaxHeadDim / kSliceLength) * sizeof(PartialSoftmax);
}

bool DecodeKernels::norm_linear(const Tensor& x, const std::optional<Tensor>& scale, float eps,
                                const Weight& weight, const std::optional<Tensor>& bias, bool gated,
                                const std::optional<Tensor>& residual, const Tensor& out,
                                Queue queue) const {
  if (!holds(weight, x.dtype) || !are_contiguous(x.dtype, x, scale, bias, residual, out)) {
    return false;
  }
  require(weight.values.ndim == 2, "the weight is ", weight.values, ", which is no matrix");
  const int64_t features[] = {weight.out_features(), weight.in_features()};
  Tensor matrix = weight.values;  // only its shape is read
  matrix.shape = features;
  const auto [rows, n, k] = linear_shape(x, scale, matrix, bias, gated, out);
  if (rows < 1 || rows > kMaxLinearRows || n < 1 || n > kMaxLength || k > kMaxLength) return false;
  if (residual) require_like(*residual, "residual", out.dtype, out.numel(), device_);
  require_apart_from(out, {x, scale, weight.values, bias, residual});

  const bool aligned = is_aligned(x, weight) && starts_on_pack(data_or_null(scale));
  if (weight.quantized() && !aligned) return false;
  const auto [kernel, tile_features, stretch] =
      norm_linear_kernel({x.dtype, weight.format, static_cast<int>(rows), aligned});
  const int64_t tiles = divide_up(n, tile_features);

  // A multiprocessor holds `all_warps`. With tiles enough, they form two blocks or more, so that
  // one streams while another adds up its tile. A short k gives more and smaller blocks.
  const int all_warps = size_.threads / kWarpSize;
  const int most_warps = tiles > size_.multiprocessors ? std::max(all_warps / 2, 1) : all_warps;
  const int warps = fewest_workers(divide_up(k, stretch), most_warps);
  const int blocks = fewest_workers(tiles, size_.multiprocessors * (all_warps / warps));

  NormLinearOperands operands{};
  operands.x = x.data;
  operands.scale = data_or_null(scale);
  operands.weight = weight.values.data;
  operands.bias = data_or_null(bias);
  operands.residual = data_or_null(residual);
  operands.out = out.data;
  operands.k = k;
  operands.rows = rows;
  operands.n = n;
  operands.eps = eps;
  operands.gated = gated;
  launch(kernel, blocks, warps * kWarpSize, operands, queue);
  return true;
}

bool DecodeKernels::cached_attention(const Tensor& qkv, const Tensor& cache, const Tensor& rotary,
                                     const Tensor& positions, const QueryHeads& heads,
                                     const std::optional<HeadNorms>& norms,
                                     const AttentionWorkspace& workspace, const Tensor& out,
                                     Queue queue) const {
  const auto q_scale = norms ? std::optional(norms->q_scale) : std::nullopt;
  const auto k_scale = norms ? std::optional(norms->k_scale) : std::nullopt;
  if (!is_kernel_float(qkv.dtype) ||
      !are_contiguous(qkv.dtype, qkv, cache, q_scale, k_scale, out) ||
      !are_contiguous(DType::kFloat32, rotary) || !are_contiguous(DType::kInt64, positions)) {
    return false;
  }
  const auto [batch, kv_heads, capacity, dim] =
      attention_shape(qkv, cache, rotary, positions, heads, out);
  for (const auto& scale : {q_scale, k_scale}) {
    if (scale) require_like(*scale, "a head's norm weight", qkv.dtype, dim, device_);
  }
  const auto& [scratch, arrivals] = workspace;
  require_like(scratch, "scratch", DType::kUInt8, scratch_bytes(), device_);
  require(starts_on_pack(scratch.data), "scratch must be aligned to ", sizeof(Pack), " bytes");
  require_like(arrivals, "arrivals", DType::kInt32, batch * heads.count, device_);
  require_apart_from(cache, {qkv, rotary, positions, q_scale, k_scale});
  require_apart_from(out, {qkv, rotary, positions, q_scale, k_scale, cache});

  const int64_t head_sets = divide_up(std::min(heads.group, heads.count), kHeadsPerBlock);
  const int64_t pieces_per_split = batch * kv_heads * head_sets;
  if (dim > kMaxHeadDim || capacity > kMaxLength || pieces_per_split > kMaxLength) return false;
  const int resident = size_.multiprocessors * kAttentionBlocks;
  const int64_t most_splits =
      std::min<int64_t>(divide_up(capacity, tuning::kMinKeysPerSplit), tuning::kMaxSplits);
  const int splits = std::clamp<int64_t>(resident / pieces_per_split, 1, most_splits);

  AttentionOperands operands{};
  operands.qkv = qkv.data;
  if (norms) {
    operands.q_norm = {norms->q_scale.data, norms->q_eps};
    operands.k_norm = {norms->k_scale.data, norms->k_eps};
  }
  operands.rotary = static_cast<const float*>(rotary.data);
  operands.positions = static_cast<const int64_t*>(positions.data);
  operands.cache = cache.data;
  operands.out = out.data;
  operands.partials = static_cast<PartialSoftmax*>(scratch.data);
  operands.arrivals = static_cast<std::uint32_t*>(arrivals.data);
  operands.batch = batch;
  operands.heads = heads.count;
  operands.kv_heads = kv_heads;
  operands.group = heads.group;
  operands.skipped = heads.skipped;
  operands.capacity = capacity;
  operands.dim = dim;
  operands.head_sets = head_sets;
  operands.splits = splits;

  // Sequences differ in length, so a large batch gets more blocks than fit: the GPU deals them out.
  const int blocks = fewest_workers(splits * pieces_per_split, tuning::kMaxWaves * resident);
  launch(attention_kernel(qkv.dtype, rows_start_on_packs(cache)), blocks,
         std::min(size_.threads, kAttentionThreads), operands, queue);
  return true;
}

bool DecodeKernels::widen(const Weight& weight, const Tensor& out, Queue queue) const {
  if (!weight.quantized() || !holds(weight, out.dtype) || !are_contiguous(out.dtype, out)) {
    return false;
  }
  const int64_t n = weight.out_features(), k = weight.in_features(), groups = k / kGroupLength;
  require(has_shape(out, {n, k}), "out is ", out, ", which does not fit ", weight.values);
  require_apart(out, weight.values);
  const int64_t pieces = divide_up(n, kWarpSize) * groups;
  if (pieces < 1 || pieces > kMaxLength || n > kMaxLength) return false;
  if (!starts_on_pack(weight.values.data) || !starts_on_pack(out.data)) return false;
  const WidenOperands operands{weight.values.data, out.data, static_cast<int>(n),
                               static_cast<int>(groups), static_cast<int>(pieces)};
  launch_elementwise(widen_kernel(out.dtype, weight.format), kWarpSize, operands, queue.stream);
  return true;
}

bool DecodeKernels::swiglu(const Tensor& gate_up, const Tensor& out, Queue queue) const {
  if (!is_kernel_float(out.dtype) || !are_contiguous(out.dtype, gate_up, out)) return false;
  require(gate_up.ndim >= 1 && out.ndim >= 1 && gate_up.size(-1) == 2 * out.size(-1) &&
              gate_up.numel() == 2 * out.numel(),
          "a gate and up of ", gate_up, " do not have an even number of columns, or do not fit ",
          out);
  require_apart(out, gate_up);
  if (out.numel() < 1 || out.size(-1) > kMaxLength) return false;
  const int width = out.size(-1), row_packs = divide_up(width * size_of(out.dtype), sizeof(Pack));
  const int64_t pieces = out.numel() / width * row_packs;
  if (pieces > kMaxLength) return false;
  const SwigluOperands operands{gate_up.data, out.data, width, row_packs, static_cast<int>(pieces)};
  launch_elementwise(swiglu_kernel(out.dtype), 1, operands, queue.stream);
  return true;
}

// Whether there are kernels for `weight` and activations of `dtype`.
bool DecodeKernels::holds(const Weight& weight, DType dtype) const {
  return is_kernel_float(dtype) && is_stored_for(weight, dtype) &&
         are_contiguous(weight.values.dtype, weight.values);
}

// Each is a Tensor, or an optional one.
template <class... Tensors>
bool DecodeKernels::are_contiguous(DType dtype, const Tensors&... tensors) const {
  const auto is_contiguous = [&](const std::optional<Tensor>& tensor) {
    return !tensor || (tensor->device == device_ && tensor->dtype == dtype && tensor->contiguous());
  };
  return (is_contiguous(tensors) && ...);
}

template <class Operands>
void DecodeKernels::launch(DecodeKernel<Operands> kernel, int blocks, int threads,
                           const Operands& operands, Queue queue) const {
  const DeviceScope scope(device_);
  queue.early &= launches_early_;
  check(launch_kernel(kernel, blocks, threads, queue, operands), "launch a decode kernel");
}

template <class Operands>
void DecodeKernels::launch_elementwise(DecodeKernel<Operands> kernel, int threads_per_piece,
                                       const Operands& operands, cudaStream_t stream) const {
  const int threads = std::min(size_.threads, kElementwiseThreads);
  const int most = tuning::kMaxWaves * size_.multiprocessors * (size_.threads / threads);
  const int blocks = fewest_workers(divide_up(operands.pieces, threads / threads_per_piece), most);
  launch(kernel, blocks, threads, operands, stream);
}

}  // namespace tpcomm::cuda
