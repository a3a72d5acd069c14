// The parts of libnccl and of the CUDA driver that tpcomm calls, declared here so that building
// needs neither. tests/nccl/abi_check.cpp holds every declaration against nccl.h and cuda.h.
#pragma once

#include <climits>
#include <cstddef>
#include <string>

namespace tpcomm::nccl {

enum class Result : int {
  kSuccess,
  kCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress,
};
enum class Op : int { kSum, kProd, kMax, kMin, kAvg };
enum class Residence : int { kHost = 1 };  // of a pre-multiplied sum's scalar
enum class Type : int {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
};

using Handle = struct OpaqueHandle*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Context = struct OpaqueContext*;

inline constexpr int kNoColor = -1;

struct UniqueId {
  char bytes[128];
};

// As of NCCL 2.28. An older library reads the fields it knows; a newer one defaults its own.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 22800;
  int blocking = 1;
  int cga_cluster_size = INT_MIN, min_ctas = INT_MIN, max_ctas = INT_MIN;
  const char* net_name = nullptr;
  int split_share = INT_MIN, traffic_class = INT_MIN;
  const char* comm_name = nullptr;
  int collnet_enable = INT_MIN, cta_policy = INT_MIN, shrink_share = INT_MIN, nvls_ctas = INT_MIN;
  int channels_per_net_peer = INT_MIN, nvlink_centric_sched = INT_MIN;
};

enum class CuResult : int { kSuccess = 0, kNotReady = 600 };
enum class CaptureStatus : int { kNone = 0, kActive = 1 };
enum class CaptureMode : int { kRelaxed = 2 };
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kStreamNonBlocking = 1;

// clang-format off
#define TPCOMM_NCCL_FUNCTIONS(X)                                                                 \
  X(ncclGetVersion,         Result, int*)                                                        \
  X(ncclGetErrorString,     const char*, Result)                                                 \
  X(ncclGetLastError,       const char*, Handle)                                                 \
  X(ncclGetUniqueId,        Result, UniqueId*)                                                   \
  X(ncclCommInitRankConfig, Result, Handle*, int, UniqueId, int, Config*)                        \
  X(ncclCommSplit,          Result, Handle, int, int, Handle*, Config*)                          \
  X(ncclCommGetAsyncError,  Result, Handle, Result*)                                             \
  X(ncclCommAbort,          Result, Handle)                                                      \
  X(ncclCommFinalize,       Result, Handle)                                                      \
  X(ncclCommDestroy,        Result, Handle)                                                      \
  X(ncclRedOpCreatePreMulSum, Result, Op*, void*, Type, Residence, Handle)                       \
  X(ncclRedOpDestroy,       Result, Op, Handle)                                                  \
  X(ncclGroupStart,         Result)                                                              \
  X(ncclGroupEnd,           Result)                                                              \
  X(ncclAllReduce,          Result, const void*, void*, size_t, Type, Op, Handle, Stream)        \
  X(ncclReduceScatter,      Result, const void*, void*, size_t, Type, Op, Handle, Stream)        \
  X(ncclReduce,             Result, const void*, void*, size_t, Type, Op, int, Handle, Stream)   \
  X(ncclAllGather,          Result, const void*, void*, size_t, Type, Handle, Stream)            \
  X(ncclBroadcast,          Result, const void*, void*, size_t, Type, int, Handle, Stream)       \
  X(ncclSend,               Result, const void*, size_t, Type, int, Handle, Stream)              \
  X(ncclRecv,               Result, void*, size_t, Type, int, Handle, Stream)

#define TPCOMM_DRIVER_FUNCTIONS(X)                                        \
  X(cuInit,                            CuResult, unsigned)                \
  X(cuGetErrorString,                  CuResult, CuResult, const char**)  \
  X(cuDeviceGet,                       CuResult, int*, int)               \
  X(cuDevicePrimaryCtxRetain,          CuResult, Context*, int)           \
  X(cuCtxGetCurrent,                   CuResult, Context*)                \
  X(cuCtxSetCurrent,                   CuResult, Context)                 \
  X(cuCtxSynchronize,                  CuResult)                          \
  X(cuStreamCreateWithPriority,        CuResult, Stream*, unsigned, int)  \
  X(cuThreadExchangeStreamCaptureMode, CuResult, CaptureMode*)            \
  X(cuStreamIsCapturing,               CuResult, Stream, CaptureStatus*)  \
  X(cuEventCreate,                     CuResult, Event*, unsigned)        \
  X(cuEventRecord,                     CuResult, Event, Stream)           \
  X(cuEventQuery,                      CuResult, Event)                   \
  X(cuEventDestroy_v2,                 CuResult, Event)
// clang-format on

#define TPCOMM_FUNCTION_POINTER(name, Return, ...) Return (*name)(__VA_ARGS__);

// The constructors throw CommError unless `path` loads and has every function. A library is never
// unloaded, as an abandoned thread may still be inside it. The `check`s throw what `result` means.

struct Library {
  explicit Library(const std::string& path);

  int version() const;
  UniqueId unique_id() const;
  void check(Result result, const char* doing) const;

  TPCOMM_NCCL_FUNCTIONS(TPCOMM_FUNCTION_POINTER)
};

struct Driver {
  explicit Driver(const std::string& path);

  void check(CuResult result, const char* doing) const;

  TPCOMM_DRIVER_FUNCTIONS(TPCOMM_FUNCTION_POINTER)
};

#undef TPCOMM_FUNCTION_POINTER

}  // namespace tpcomm::nccl
