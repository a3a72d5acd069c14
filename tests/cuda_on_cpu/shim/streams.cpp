// Devices, streams, events, graphs and launches.
#include <cuda_runtime.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <thread>
#include <utility>

namespace shim {
namespace {

// Written only while a test sets up, since a lock taken for writing would order the ranks.
std::shared_mutex registry;
std::set<const void*> loaded_kernels;
std::set<Stream*> streams;

thread_local int current_device = 0;
std::atomic<bool> context_on_gpu_0{false};  // the only one that anything asks about

int context_state(int device, unsigned*, int* active) {
  *active = device != 0 || context_on_gpu_0.load(std::memory_order_relaxed);
  return 0;
}

}  // namespace

struct Event {
  std::shared_future<void> reached;
  unsigned long long capture = 0;
};

class Stream {
 public:
  void push(Task task) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    filled_.notify_one();
  }

  unsigned long long capture = 0;
  Graph captured;

 private:
  Task pop() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [this] { return !queue_.empty(); });
    Task task = std::move(queue_.front());
    queue_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Task> queue_;
  std::thread worker_{[this] {
    for (;;) pop()();
  }};
};

Stream* new_stream() {
  const std::lock_guard lock(registry);
  return *streams.insert(new Stream).first;
}

void enqueue(Stream* stream, Task task) {
  if (!stream) return task();
  if (stream->capture) return stream->captured.push_back(std::move(task));
  stream->push(std::move(task));
}

void begin_capture(Stream* stream) {
  static std::atomic<unsigned long long> captures{0};
  stream->capture = captures.fetch_add(1, std::memory_order_relaxed) + 1;
}

Graph end_capture(Stream* stream) {
  stream->capture = 0;
  return std::exchange(stream->captured, {});
}

void replay(const Graph& graph, Stream* stream) {
  for (const Task& task : graph) enqueue(stream, task);
}

cudaError_t launch(const void* kernel, dim3 blocks, dim3 threads, Stream* stream, Task body) {
  if (blocks.x == 0 || (std::shared_lock(registry), !loaded_kernels.count(kernel))) {
    return cudaErrorInvalidValue;
  }
  enqueue(stream, [=] {
    thread_local Grid grid;
    grid.run(blocks.x, threads.x, body);
  });
  return cudaSuccess;
}

}  // namespace shim

using namespace shim;

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInsufficientDriver) return "the driver is too old";
  return error == cudaErrorPeerAccessUnsupported ? "no peer access" : "invalid use of the runtime";
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  if (device == 0) context_on_gpu_0.store(true, std::memory_order_relaxed);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int) {
  if (std::strcmp(name, "cuDevicePrimaryCtxGetState") != 0) return cudaErrorInvalidValue;
  *function = reinterpret_cast<void*>(context_state);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int) {
  if (std::getenv("SHIM_OLD_DRIVER")) return cudaErrorInsufficientDriver;
  *value = attribute == cudaDevAttrMultiProcessorCount ? 6 : 32;  // each thread is a host's
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  const std::lock_guard lock(registry);
  loaded_kernels.insert(kernel);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::shared_lock lock(registry);
  for (Stream* stream : streams) cudaStreamSynchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Event event;
  cudaEventRecord(&event, stream);
  event.reached.wait();
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id) {
  *id = stream ? stream->capture : 0;
  *status = *id ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto promise = std::make_shared<std::promise<void>>();
  *event = {promise->get_future(), stream ? stream->capture : 0};
  enqueue(stream, [promise] { promise->set_value(); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int, Site site) {
  if (event->capture != (stream ? stream->capture : 0)) return cudaErrorStreamCaptureIsolation;
  if (!is_mutant(site)) enqueue(stream, [reached = event->reached] { reached.wait(); });
  return cudaSuccess;
}
