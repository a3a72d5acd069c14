// Contexts, streams, events and graphs. Each kernel is a thread.
#include "driver.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <optional>
#include <thread>
#include <vector>

using namespace tpcomm::nccl;

struct tpcomm::nccl::OpaqueEvent {
  host::Work work;
};

namespace host {
namespace {

constexpr std::size_t kLaunchQueue = 64;

struct State {
  std::mutex mutex;
  std::map<std::string, int> injected, calls;
  std::map<Stream, std::deque<Work>> streams;  // the latest kernels of each
  std::optional<Stream> captured;
  std::vector<std::function<void(Stream)>> graph;
  bool context_locked = false;
  std::condition_variable context_unlocked;
};
State& state = *new State;  // never destroyed: kernels may outlive main

thread_local Context context = nullptr;
thread_local CaptureMode capture_mode{};

void pass_context_lock() {
  std::unique_lock lock(state.mutex);
  state.context_unlocked.wait(lock, [] { return !state.context_locked; });
}

void wait_for_streams() {
  std::unique_lock lock(state.mutex);
  const auto streams = state.streams;
  lock.unlock();
  for (const auto& [stream, queue] : streams) {
    if (!queue.empty()) queue.back().wait();
  }
}

}  // namespace

void misuse(const char* rule) {
  std::fprintf(stderr, "misuse of NCCL or CUDA: %s\n", rule);
  std::abort();
}

int enter(const char* function, int otherwise) {
  std::unique_lock lock(state.mutex);
  ++state.calls[function];
  const auto found = state.injected.find(function);
  const int result = found == state.injected.end() ? otherwise : found->second;
  lock.unlock();
  while (result == kHang) pause();
  return result;
}

void require_context() {
  if (!context) misuse("the thread has no current context");
}

char* buffer(const void* pointer, Stream) { return static_cast<char*>(const_cast<void*>(pointer)); }

Work enqueue(Stream stream, Work previous, std::function<void()> kernel) {
  pass_context_lock();
  std::promise<void> promise;
  const Work work = promise.get_future();
  std::unique_lock lock(state.mutex);
  std::deque<Work>& queue = state.streams[stream];
  std::thread([=, last = queue.empty() ? Work() : queue.back(),
               done = std::move(promise)]() mutable {
    if (last.valid()) last.wait();
    if (previous.valid()) previous.wait();
    kernel();
    done.set_value();
  }).detach();
  queue.push_back(work);
  if (queue.size() > kLaunchQueue) {
    const Work oldest = queue.front();
    queue.pop_front();
    lock.unlock();
    oldest.wait();
  }
  return work;
}

void launch_or_capture(Stream stream, std::function<void(Stream)> launch) {
  {
    const std::lock_guard lock(state.mutex);
    if (state.captured == stream) return state.graph.push_back(std::move(launch));
  }
  launch(stream);
}

}  // namespace host

using host::state;

#define ENTER()              \
  host::pass_context_lock(); \
  if (const int injected = host::enter(__func__)) return static_cast<CuResult>(injected)

extern "C" {

void host_inject(const char* function, int result) {
  const std::lock_guard lock(state.mutex);
  state.injected[function] = result;
}

int host_calls(const char* function) {
  const std::lock_guard lock(state.mutex);
  return state.calls[function];
}

void host_begin_capture(Stream stream) {
  const std::lock_guard lock(state.mutex);
  state.captured = stream;
}

void host_end_capture() {
  const std::lock_guard lock(state.mutex);
  state.captured.reset();
}

void host_replay(Stream stream) {
  for (const auto& launch : state.graph) launch(stream);
}

void host_destroy_graph() { state.graph.clear(); }

void host_load_kernel() {
  std::unique_lock lock(state.mutex);
  state.context_locked = true;
  lock.unlock();
  host::wait_for_streams();
  lock.lock();
  state.context_locked = false;
  state.context_unlocked.notify_all();
}

CuResult cuInit(unsigned) {
  ENTER();
  return CuResult::kSuccess;
}

CuResult cuGetErrorString(CuResult, const char** text) {
  *text = "an injected error";
  return CuResult::kSuccess;
}

CuResult cuDeviceGet(int* device, int index) {
  *device = index;
  return CuResult::kSuccess;
}

CuResult cuDevicePrimaryCtxRetain(Context* context, int) {
  *context = reinterpret_cast<Context>(&state);
  return CuResult::kSuccess;
}

CuResult cuCtxGetCurrent(Context* context) {
  *context = host::context;
  return CuResult::kSuccess;
}

CuResult cuCtxSetCurrent(Context context) {
  host::context = context;
  return CuResult::kSuccess;
}

CuResult cuCtxSynchronize() {
  ENTER();
  host::require_context();
  host::wait_for_streams();
  return CuResult::kSuccess;
}

CuResult cuStreamCreateWithPriority(Stream* stream, unsigned, int) {
  ENTER();
  host::require_context();
  *stream = reinterpret_cast<Stream>(new char);
  return CuResult::kSuccess;
}

CuResult cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(*mode, host::capture_mode);
  return CuResult::kSuccess;
}

CuResult cuStreamIsCapturing(Stream stream, CaptureStatus* status) {
  ENTER();
  host::require_context();
  const std::lock_guard lock(state.mutex);
  *status = state.captured == stream ? CaptureStatus::kActive : CaptureStatus::kNone;
  return CuResult::kSuccess;
}

CuResult cuEventCreate(Event* event, unsigned) {
  ENTER();
  host::require_context();
  *event = new OpaqueEvent;
  return CuResult::kSuccess;
}

CuResult cuEventRecord(Event event, Stream stream) {
  ENTER();
  host::require_context();
  const std::lock_guard lock(state.mutex);
  if (state.captured == stream) host::misuse("an event recorded in a capture cannot be queried");
  const std::deque<host::Work>& queue = state.streams[stream];
  event->work = queue.empty() ? host::Work() : queue.back();
  return CuResult::kSuccess;
}

CuResult cuEventQuery(Event event) {
  ENTER();
  const std::lock_guard lock(state.mutex);
  if (state.captured && host::capture_mode != CaptureMode::kRelaxed) {
    host::misuse("querying an event ruins a capture, unless the thread's mode is relaxed");
  }
  const host::Work& work = event->work;
  const bool ready =
      !work.valid() || work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ready ? CuResult::kSuccess : CuResult::kNotReady;
}

CuResult cuEventDestroy_v2(Event event) {
  ENTER();
  delete event;
  return CuResult::kSuccess;
}
}
