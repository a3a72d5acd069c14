// Compiles only if csrc/nccl/api.h agrees with NVIDIA's headers.
#include <cuda.h>
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "nccl/api.h"

namespace own = tpcomm::nccl;
using namespace own;  // for the tables of functions

// NVIDIA's name for one of our types.
template <class T>
struct Theirs {
  using type = T;
};
template <class T>
using theirs = typename Theirs<T>::type;
template <class T>
struct Theirs<T*> {
  using type = theirs<T>*;
};

#define SAME_TYPE(Own, Their)                                                    \
  static_assert(sizeof(Own) == sizeof(Their) && alignof(Own) == alignof(Their)); \
  template <>                                                                    \
  struct Theirs<Own> {                                                           \
    using type = Their;                                                          \
  }

SAME_TYPE(own::Result, ncclResult_t);
SAME_TYPE(own::Op, ncclRedOp_t);
SAME_TYPE(own::Residence, ncclScalarResidence_t);
SAME_TYPE(own::Type, ncclDataType_t);
SAME_TYPE(own::Handle, ncclComm_t);
SAME_TYPE(own::UniqueId, ncclUniqueId);
SAME_TYPE(own::Stream, CUstream);
SAME_TYPE(own::Event, CUevent);
SAME_TYPE(own::Context, CUcontext);
SAME_TYPE(own::CuResult, CUresult);
SAME_TYPE(own::CaptureStatus, CUstreamCaptureStatus);
SAME_TYPE(own::CaptureMode, CUstreamCaptureMode);
template <>
struct Theirs<own::Config> {  // a later NCCL's may be longer
  using type = ncclConfig_t;
};

template <class Return, class... Arguments>
theirs<Return> (*translated(Return (*)(Arguments...)))(theirs<Arguments>...);

#define SAME_PROTOTYPE(name, Return, ...)                                                 \
  static_assert(                                                                          \
      std::is_same_v<decltype(translated(static_cast<Return (*)(__VA_ARGS__)>(nullptr))), \
                     decltype(&name)>,                                                    \
      #name);

TPCOMM_NCCL_FUNCTIONS(SAME_PROTOTYPE)
TPCOMM_DRIVER_FUNCTIONS(SAME_PROTOTYPE)

// cuda.h renames a function with a macro when its ABI changes, and dlsym must get the new name.
constexpr bool same_text(const char* a, const char* b) {
  return *a == *b && (!*a || same_text(a + 1, b + 1));
}
#define TEXT(name) #name
#define NOT_RENAMED(name, ...) static_assert(same_text(#name, TEXT(name)), #name);
TPCOMM_NCCL_FUNCTIONS(NOT_RENAMED)
TPCOMM_DRIVER_FUNCTIONS(NOT_RENAMED)

#define SAME_VALUE(ours, their) static_assert(static_cast<int>(own::ours) == their)

SAME_VALUE(Result::kSuccess, ncclSuccess);
SAME_VALUE(Result::kCudaError, ncclUnhandledCudaError);
SAME_VALUE(Result::kSystemError, ncclSystemError);
SAME_VALUE(Result::kInternalError, ncclInternalError);
SAME_VALUE(Result::kInvalidArgument, ncclInvalidArgument);
SAME_VALUE(Result::kInvalidUsage, ncclInvalidUsage);
SAME_VALUE(Result::kRemoteError, ncclRemoteError);
SAME_VALUE(Result::kInProgress, ncclInProgress);
SAME_VALUE(Op::kSum, ncclSum);
SAME_VALUE(Op::kProd, ncclProd);
SAME_VALUE(Op::kMax, ncclMax);
SAME_VALUE(Op::kMin, ncclMin);
SAME_VALUE(Op::kAvg, ncclAvg);
SAME_VALUE(Residence::kHost, ncclScalarHostImmediate);
SAME_VALUE(Type::kInt8, ncclInt8);
SAME_VALUE(Type::kUInt8, ncclUint8);
SAME_VALUE(Type::kInt32, ncclInt32);
SAME_VALUE(Type::kUInt32, ncclUint32);
SAME_VALUE(Type::kInt64, ncclInt64);
SAME_VALUE(Type::kUInt64, ncclUint64);
SAME_VALUE(Type::kFloat16, ncclFloat16);
SAME_VALUE(Type::kFloat32, ncclFloat32);
SAME_VALUE(Type::kFloat64, ncclFloat64);
SAME_VALUE(Type::kBFloat16, ncclBfloat16);
SAME_VALUE(kNoColor, NCCL_SPLIT_NOCOLOR);
SAME_VALUE(CuResult::kSuccess, CUDA_SUCCESS);
SAME_VALUE(CuResult::kNotReady, CUDA_ERROR_NOT_READY);
SAME_VALUE(CaptureStatus::kNone, CU_STREAM_CAPTURE_STATUS_NONE);
SAME_VALUE(CaptureStatus::kActive, CU_STREAM_CAPTURE_STATUS_ACTIVE);
SAME_VALUE(CaptureMode::kRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME_VALUE(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
SAME_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);

constexpr own::Config kOurs;
constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;

#define SAME_PLACE(ours, their)                                                 \
  static_assert(offsetof(own::Config, ours) == offsetof(ncclConfig_t, their) && \
                std::is_same_v<decltype(kOurs.ours), decltype(kTheirs.their)>)
#define SAME_FIELD(ours, their) \
  SAME_PLACE(ours, their);      \
  static_assert(kOurs.ours == kTheirs.their)

SAME_PLACE(size, size);
SAME_PLACE(version, version);
SAME_PLACE(blocking, blocking);
SAME_FIELD(magic, magic);
SAME_FIELD(cga_cluster_size, cgaClusterSize);
SAME_FIELD(min_ctas, minCTAs);
SAME_FIELD(max_ctas, maxCTAs);
SAME_FIELD(net_name, netName);
SAME_FIELD(split_share, splitShare);
SAME_FIELD(traffic_class, trafficClass);
SAME_FIELD(comm_name, commName);
SAME_FIELD(collnet_enable, collnetEnable);
SAME_FIELD(cta_policy, CTAPolicy);
SAME_FIELD(shrink_share, shrinkShare);
SAME_FIELD(nvls_ctas, nvlsCTAs);
SAME_FIELD(channels_per_net_peer, nChannelsPerNetPeer);
SAME_FIELD(nvlink_centric_sched, nvlinkCentricSched);
static_assert(kOurs.version / 100 == kTheirs.version / 100
                  ? kOurs.size == kTheirs.size
                  : kOurs.version < kTheirs.version && kOurs.size <= kTheirs.size);
