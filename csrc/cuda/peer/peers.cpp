#include "cuda/peer/peers.h"

#include <algorithm>
#include <cstring>

#include "cuda/common/grid.h"
#include "cuda/tuning.h"

namespace tpcomm::cuda {
namespace {

constexpr int kPackBytes = sizeof(Pack);
constexpr int kMaxSlotBytes = 64 << 20;  // keeps every index in a window within an int

void require_valid(const Geometry& geometry) {
  const auto [blocks, threads, slot_bytes, one_shot_bytes, one_trip_bytes] = geometry;
  require(blocks >= 1 && blocks <= kMaxBlocks, "blocks must be from 1 to ", kMaxBlocks);
  require_whole_warps(threads);
  require(slot_bytes > 0 && slot_bytes <= kMaxSlotBytes && slot_bytes % kPackBytes == 0,
          "slot_bytes must be a multiple of ", kPackBytes, " up to ", kMaxSlotBytes);
  require(one_shot_bytes >= 0 && one_shot_bytes <= slot_bytes, "one_shot_bytes must fit a slot");
  require(one_trip_bytes >= 0 && one_trip_bytes <= slot_bytes && one_trip_bytes % kPackBytes == 0,
          "one_trip_bytes must be a multiple of ", kPackBytes, ", and fit a slot");
}

void load_kernels() {
  for (DType dtype : kKernelFloats) {
    load_kernel(one_shot_kernel(dtype));
    load_kernel(two_shot_kernel(dtype));
    load_kernel(rms_norm_kernel(dtype));
  }
  for_each_matmul_variant(
      [](const MatmulVariant& variant) { load_kernel(linear_kernel(variant).kernel); });
}

// The product of all lengths but the last, or some number above INT32_MAX.
std::int64_t rows_of(const Tensor& x) {
  require(x.ndim >= 1, "x must have a dimension");
  constexpr std::int64_t kMany = std::int64_t{1} << 31;
  std::int64_t rows = 1;
  for (int dim = 0; dim < x.ndim - 1; ++dim) {
    rows = std::min(rows * std::min(x.size(dim), kMany), kMany);
  }
  return rows;
}

// 62 bits of the digest, in words that cannot be empty.
Pack header_of(const Call& call, WeightFormat format) {
  const auto word = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits) >> 1; };
  return {{word(call.digest()), word(call.digest() >> 32), static_cast<std::uint32_t>(format), 0}};
}

std::uint64_t digest_in(const Pack& header) {
  return std::uint64_t{header.word[1]} << 32 | header.word[0];
}

// Described by its result, since the ranks may differ in k.
Call linear_call(const Tensor& x, std::int64_t n) {
  std::int64_t shape[kMaxDims];
  std::copy_n(x.shape, x.ndim, shape);
  shape[x.ndim - 1] = n;
  return Call(Kind::kLinearAllReduce).on(x.dtype, shape, x.ndim);
}

}  // namespace

Geometry default_geometry(int device, int size, int ranks_on_device) {
  require(ranks_on_device >= 1, "ranks_on_device must be positive");
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  // A block may fill its multiprocessor.
  const int share = (multiprocessors - tuning::kSpareMultiprocessors) / ranks_on_device;
  return {std::clamp(share, 1, kMaxBlocks), kMaxThreads, tuning::kSlotBytes,
          tuning::one_shot_bytes(size), tuning::kOneTripBytes};
}

Peers::Peers(int device, int rank, int size, double timeout, const Geometry& geometry,
             std::uint64_t calls_made)
    : device_(device), rank_(rank), size_(size), geometry_(geometry) {
  require(size <= kMaxRanks, "the peer kernels take at most ", kMaxRanks, " ranks");
  require(rank >= 0 && rank < size, "rank ", rank, " is not one of ", size);
  set_timeout(timeout);
  require_valid(geometry);

  const DeviceScope scope(device_);
  load_kernels();
  launches_early_ = supports_early_launch(one_shot_kernel(DType::kFloat32));
  windows_.emplace(rank, size, geometry, calls_made);
  void *on_host = nullptr, *on_device = nullptr;
  check(cudaHostAlloc(&on_host, sizeof(Status), cudaHostAllocMapped), "allocate pinned memory");
  check(cudaHostGetDevicePointer(&on_device, on_host, 0), "map pinned memory");
  status_ = new (on_host) Status{};

  comm_.status = static_cast<Status*>(on_device);
  comm_.rank = rank;
  comm_.size = size;
  comm_.mailbox_packs = geometry.one_trip_bytes / kPackBytes;
  comm_.slot_packs = geometry.slot_bytes / kPackBytes;
}

Peers::~Peers() { abort(); }  // freeing a window waits for the device

void Peers::set_timeout(double timeout) {
  require(timeout > 0, "the timeout must be positive");
  timeout_ = timeout;
}

std::string Peers::export_handle() {
  const std::lock_guard lock(mutex_);
  const DeviceScope scope(device_);
  return windows_->export_handle();
}

void Peers::connect(const std::vector<std::string>& handles) {
  const std::lock_guard lock(mutex_);
  const DeviceScope scope(device_);
  windows_->connect(handles);
}

void Peers::connect_in_process(const std::vector<Peers*>& ranks) {
  require(ranks.size() <= kMaxRanks, "the peer kernels take at most ", kMaxRanks, " ranks");
  std::vector<const Windows*> windows;
  std::vector<std::unique_lock<std::mutex>> locks;
  for (int rank = 0; rank < static_cast<int>(ranks.size()); ++rank) {
    require(ranks[rank] && ranks[rank]->rank_ == rank, "the ranks must be given in order");
    require(ranks[rank]->device_ == ranks[0]->device_, "ranks in one process must share a GPU");
    locks.emplace_back(ranks[rank]->mutex_);
    windows.push_back(&*ranks[rank]->windows_);
  }
  for (Peers* peers : ranks) peers->windows_->connect(windows);
}

bool Peers::all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Queue queue) {
  require_contiguous(src, "src", device_);
  require_like(dst, "dst", src.dtype, src.numel(), device_);
  if (src.data != dst.data) require_apart(src, dst);
  if (!is_kernel_float(src.dtype) || (op != ReduceOp::kSum && op != ReduceOp::kAvg)) return false;

  const std::int64_t whole = divide_up(src.nbytes(), kPackBytes);
  const bool one_shot = whole * kPackBytes <= geometry_.one_shot_bytes;
  const std::int64_t packs = one_shot ? whole : divide_up(whole, size_);
  if (!one_shot && 2 * packs > comm_.slot_packs) return false;
  const Work work{Call(Kind::kAllReduce).on(src).with(op), divide_up(packs, geometry_.threads),
                  one_shot && fits_one_trip(packs)};
  launch(one_shot ? one_shot_kernel(src.dtype) : two_shot_kernel(src.dtype), work,
         {src.data, dst.data, static_cast<int>(src.numel()), static_cast<int>(packs),
          op == ReduceOp::kAvg},
         queue);
  return true;
}

bool Peers::linear_all_reduce(const Tensor& x, const Weight& weight,
                              const std::optional<Tensor>& bias,
                              const std::optional<Tensor>& residual, const Tensor& out,
                              Queue queue) {
  const Tensor& values = weight.values;
  require_contiguous(x, "x", device_);
  const std::int64_t rows = rows_of(x), k = x.size(-1);
  require(values.ndim == 2 && weight.in_features() == k, "a ", values, " weight does not fit x, a ",
          x);
  const std::int64_t n = weight.out_features();
  if (!is_kernel_float(x.dtype) || rows < 1 || rows > kMaxLinearRows) return false;
  if (n < 1 || n > geometry_.slot_bytes) return false;
  const bool aligned = is_aligned(x, weight);
  const auto [kernel, tile_features] =
      linear_kernel({x.dtype, weight.format, static_cast<int>(rows), aligned});
  const int tiles = divide_up(n, tile_features);
  const std::int64_t packs = rows * tiles * tile_features * sizeof(float) / kPackBytes;
  if (packs > comm_.slot_packs) return false;

  require_contiguous(values, "weight", device_);
  require(is_stored_for(weight, x.dtype),
          "weight must have the dtype and shape of its format, but is ", values);
  require(aligned || !weight.quantized(), "x and a quantised weight must be aligned to ",
          kPackBytes, " bytes");
  require(k <= kMaxLength, "x must have at most ", kMaxLength, " features");
  require_like(out, "out", x.dtype, rows * n, device_);
  if (bias) require_like(*bias, "bias", x.dtype, n, device_);
  if (residual) require_like(*residual, "residual", x.dtype, rows * n, device_);
  require_apart(out, x);
  require_apart(out, values);
  launch(kernel, {linear_call(x, n), tiles, fits_one_trip(packs), weight.format},
         {x.data, values.data, bias ? bias->data : nullptr, residual ? residual->data : nullptr,
          out.data, static_cast<int>(rows), static_cast<int>(n), static_cast<int>(k), tiles},
         queue);
  return true;
}

bool Peers::all_reduce_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                float eps, const Tensor& normed, const Tensor& new_residual,
                                Queue queue) {
  require_contiguous(x, "x", device_);
  const std::int64_t rows = rows_of(x), n = x.size(-1);
  require_like(weight, "weight", x.dtype, n, device_);
  require_like(residual, "residual", x.dtype, x.numel(), device_);
  require_like(normed, "normed", x.dtype, x.numel(), device_);
  require_like(new_residual, "new_residual", x.dtype, x.numel(), device_);
  require_apart(normed, new_residual);
  if (!is_kernel_float(x.dtype) || x.numel() == 0) return false;
  const std::int64_t row_packs = divide_up(weight.nbytes(), kPackBytes), packs = rows * row_packs;
  if (packs * kPackBytes > geometry_.one_shot_bytes) return false;

  launch(rms_norm_kernel(x.dtype),
         {Call(Kind::kAllReduceRmsNorm).on(x), rows, fits_one_trip(packs)},
         {x.data, residual.data, weight.data, normed.data, new_residual.data, eps,
          static_cast<int>(rows), static_cast<int>(n), static_cast<int>(row_packs)},
         queue);
  return true;
}

std::optional<Report> Peers::report() const {
  if (!__atomic_load_n(&status_->reported, __ATOMIC_ACQUIRE)) return {};
  Call own_call;
  std::memcpy(static_cast<void*>(&own_call), &status_->call, sizeof own_call);
  const Pack& own = status_->headers[rank_];
  const auto describe = [&](const Pack& header) -> std::string {
    if (digest_in(header) == digest_in(own)) {
      return concat(own_call,
                    header.word[2] == own.word[2] ? "" : " with another format of weight");
    }
    const std::lock_guard lock(captured_mutex_);
    const auto known = captured_.find(digest_in(header));
    return known == captured_.end() ? "another call" : concat(known->second);
  };
  Report report{{}, status_->aborted, timeout_};
  for (int peer = 0; peer < size_; ++peer) {
    const Pack& header = status_->headers[peer];
    const bool absent = status_->missing >> peer & 1;
    const bool differs = !absent && std::memcmp(&header, &own, sizeof own) != 0;
    report.ranks.push_back({absent, differs, absent ? "" : describe(header)});
  }
  return report;
}

void Peers::abort() { __atomic_store_n(&status_->abort, 1, __ATOMIC_RELAXED); }

void Peers::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  const DeviceScope scope(device_);
  check(cudaDeviceSynchronize(), "finish the kernels in flight");
  if (graphs_.any()) windows_->abandon();
}

bool Peers::disconnect() {
  const std::lock_guard lock(mutex_);
  require(closed_, "close the peer kernels before disconnecting them");
  if (graphs_.any()) return false;
  const DeviceScope scope(device_);
  windows_->disconnect();
  return true;
}

void Peers::free() {
  const std::lock_guard lock(mutex_);
  const DeviceScope scope(device_);
  windows_->free();
}

bool Peers::fits_one_trip(std::int64_t packs) const {
  return comm_.mailbox_packs > 0 && packs <= comm_.mailbox_packs;
}

template <class Operands>
void Peers::launch(Kernel<Operands> kernel, const Work& work, const Operands& operands,
                   Queue queue) {
  if (__atomic_load_n(&status_->abort, __ATOMIC_RELAXED)) {
    throw CommError("the peer kernels were aborted");
  }
  const std::lock_guard lock(mutex_);
  if (closed_ || !windows_->connected()) throw CommError("the peer kernels are not connected");
  DeviceComm comm = comm_;
  comm.timeout_ns = std::min(timeout_ * 1e9, 1e18);
  comm.one_trip = work.one_trip;
  comm.header = header_of(work.call, work.format);
  static_assert(sizeof comm.call == sizeof work.call && std::is_trivially_copyable_v<Call>);
  std::memcpy(&comm.call, &work.call, sizeof comm.call);
  for (int peer = 0; peer < size_; ++peer) comm.windows[peer] = windows_->of(peer);

  const DeviceScope scope(device_);
  order_.before_launch_on(queue.stream);
  if (graphs_.note(queue.stream)) {
    const std::lock_guard captured_lock(captured_mutex_);
    captured_.try_emplace(digest_in(comm.header), work.call);
  }
  queue.early &= launches_early_;
  const int blocks = fewest_workers(work.pieces, geometry_.blocks);
  check(launch_kernel(kernel, blocks, geometry_.threads, queue, comm, operands),
        "launch a peer kernel");
}

}  // namespace tpcomm::cuda
