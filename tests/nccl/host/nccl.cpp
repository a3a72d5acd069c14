// Communicators, groups and collectives.
#include <unistd.h>

#include <random>
#include <set>
#include <utility>

#include "arithmetic.h"
#include "driver.h"
#include "mesh.h"

using namespace tpcomm::nccl;
using host::Mesh;
using host::Transfer;

// Never freed, so that a use after the end can be reported.
struct tpcomm::nccl::OpaqueHandle {
  OpaqueHandle(const std::string& name, int rank, int size)
      : name(name),
        rank(rank),
        size(size),
        setup(name + "s", rank, size),
        data(name + "d", rank, size) {}

  const std::string name;
  const int rank, size;
  const Mesh setup, data;  // for the host and for kernels
  int splits = 0;
  std::set<int> connected;  // lanes
  std::atomic<bool> in_use{false}, aborted{false}, ended{false};
  std::atomic<Result> async_error{Result::kSuccess};
  std::atomic<int> references{0};  // from graphs and from kernels that have not finished
  host::Work last_kernel;
};

namespace {

constexpr int kRing = -1;  // the lane of collectives. That of a message is 2 * peer + sends.

// The calls between the outermost ncclGroupStart and ncclGroupEnd. They make one kernel.
struct Group {
  Handle comm = nullptr;
  Stream stream = nullptr;
  std::vector<std::function<void()>> collectives;
  std::vector<Transfer> messages;
};
thread_local Group group;
thread_local int depth = 0;

void require_alive(Handle comm) {
  if (comm->ended) host::misuse("the communicator was destroyed or aborted");
}

class Exclusive {
 public:
  explicit Exclusive(Handle comm) : comm_(comm) {
    host::require_context();
    require_alive(comm);
    if (comm->in_use.exchange(true)) host::misuse("two threads use one communicator at once");
  }
  ~Exclusive() { comm_->in_use = false; }

 private:
  Handle comm_;
};

Result lost_peer() { return Result{host::enter("lost peer", int(Result::kRemoteError))}; }

void wait_for_abort(Handle comm) {
  while (!comm->aborted) usleep(1000);
}

Result transfer_on_host(Handle comm, const std::vector<Transfer>& transfers) {
  const Mesh::Outcome outcome = comm->setup.run(transfers, comm->aborted);
  if (outcome == Mesh::Outcome::kDone) return Result::kSuccess;
  if (outcome == Mesh::Outcome::kPeerLost && lost_peer() != Result::kSuccess) return lost_peer();
  wait_for_abort(comm);
  return Result::kInternalError;
}

void transfer_in_kernel(Handle comm, const std::vector<Transfer>& transfers) {
  if (const int broken = host::enter("link")) {
    comm->async_error = Result{broken};
    return wait_for_abort(comm);
  }
  if (comm->data.run(transfers, comm->aborted) != Mesh::Outcome::kPeerLost) return;
  comm->async_error = lost_peer();
  wait_for_abort(comm);
}

// Transfers that give each rank in `to` its part of `src`, and put one part from each rank in
// `from` into `dst`. A stride of 0 uses one part for all. A rank's part for itself is copied now.
constexpr int kAll = -1;
std::vector<Transfer> routes(Handle comm, int from, const void* src, std::size_t src_stride, int to,
                             void* dst, std::size_t dst_stride, std::size_t bytes) {
  const auto between = [&](int a, int b) {
    return (from == kAll || from == a) && (to == kAll || to == b);
  };
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; ++peer) {
    char* out = const_cast<char*>(static_cast<const char*>(src)) + peer * src_stride;
    char* in = static_cast<char*>(dst) + peer * dst_stride;
    if (peer == comm->rank) {
      if (between(peer, peer)) std::memmove(in, out, bytes);
      continue;
    }
    if (between(comm->rank, peer)) transfers.push_back({peer, true, out, bytes});
    if (between(peer, comm->rank)) transfers.push_back({peer, false, in, bytes});
  }
  return transfers;
}

void exchange_messages(Handle comm, std::vector<Transfer> messages) {
  const auto own = std::partition(messages.begin(), messages.end(),
                                  [&](const Transfer& each) { return each.peer != comm->rank; });
  if (own != messages.end()) {
    if (messages.end() - own != 2) host::misuse("a message to oneself needs its receive");
    std::memcpy(own[own->sends].data, own[!own->sends].data, own->bytes);
  }
  transfer_in_kernel(comm, {messages.begin(), own});
}

// Both ends of each new lane meet on the host.
Result connect(const Group& calls) {
  const Handle comm = calls.comm;
  std::vector<std::size_t> lanes(comm->size, 0);
  if (!calls.collectives.empty() && comm->connected.insert(kRing).second) {
    lanes.assign(comm->size, 1);
  }
  for (const Transfer& message : calls.messages) {
    lanes[message.peer] += comm->connected.insert(2 * message.peer + message.sends).second;
  }
  char greeting[3] = {}, reply[3];
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank) continue;
    transfers.push_back({peer, true, greeting, lanes[peer]});
    transfers.push_back({peer, false, reply, lanes[peer]});
  }
  return transfer_on_host(comm, transfers);
}

Result launch_group() {
  const Group calls = std::exchange(group, {});
  const Handle comm = calls.comm;
  if (!comm) return Result::kSuccess;
  const Exclusive exclusive(comm);
  if (const Result result = connect(calls); result != Result::kSuccess) return result;
  ++comm->references;
  const std::shared_ptr<void> reference(comm, [](Handle held) { --held->references; });
  host::launch_or_capture(calls.stream, [calls, comm, reference](Stream stream) {
    comm->last_kernel = host::enqueue(stream, comm->last_kernel, [calls, comm, reference] {
      for (const auto& collective : calls.collectives) {
        if (!comm->aborted) collective();
      }
      if (!comm->aborted) exchange_messages(comm, calls.messages);
    });
  });
  return Result::kSuccess;
}

template <class Add>
Result add_to_group(Handle comm, Stream stream, const Add& add) {
  require_alive(comm);
  if (group.comm && (group.comm != comm || group.stream != stream)) {
    host::misuse("a group was left open");
  }
  group.comm = comm;
  group.stream = stream;
  add();
  return depth ? Result::kSuccess : launch_group();
}

Result collective(Handle comm, Stream stream, std::size_t count, std::function<void()> kernel) {
  if (count == 0) return Result::kSuccess;  // without meeting the other ranks
  return add_to_group(comm, stream, [&] { group.collectives.push_back(kernel); });
}

Result message(Handle comm, Stream stream, const Transfer& transfer) {
  if (transfer.peer < 0 || transfer.peer >= comm->size) return Result::kInvalidArgument;
  return add_to_group(comm, stream, [&] { group.messages.push_back(transfer); });
}

// `scattered`: each rank reduces its own part of `src`. Else `root`, or all, reduce the whole.
Result reduction(const void* src, void* dst, std::size_t count, Type type, Op op, int root,
                 bool scattered, Handle comm, Stream stream) {
  src = host::buffer(src, stream);
  dst = host::buffer(dst, stream);
  return collective(comm, stream, count, [=] {
    const std::size_t bytes = count * host::size_of(type);
    std::vector<char> terms(bytes * comm->size);
    transfer_in_kernel(
        comm, routes(comm, kAll, src, scattered ? bytes : 0, root, terms.data(), bytes, bytes));
    if (comm->aborted || (root != kAll && root != comm->rank)) return;
    host::with_type(type, [&](auto* null) {
      using Pointer = decltype(null);
      host::reduce(Pointer(terms.data()), comm->size, count, op, Pointer(dst));
    });
  });
}

// Like NCCL, this waits for the communicator's kernels and for the graphs that hold it.
Result end(Handle comm) {
  if (comm->ended.exchange(true)) host::misuse("the communicator was ended twice");
  while (comm->references > 0) usleep(200);
  comm->setup.disconnect();
  comm->data.disconnect();
  return Result::kSuccess;
}

}  // namespace

#define ENTER() \
  if (const int injected = host::enter(__func__)) return static_cast<Result>(injected)

extern "C" {

Result ncclGetVersion(int* version) {
  *version = host::enter("version", 22809);
  return Result::kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == Result::kRemoteError ? "a remote error" : "an injected error";
}

const char* ncclGetLastError(Handle) { return ""; }

Result ncclGetUniqueId(UniqueId* id) {
  ENTER();
  std::random_device random;
  *id = {};
  ("host-nccl-" + std::to_string(random()) + std::to_string(random())).copy(id->bytes, 40);
  return Result::kSuccess;
}

Result ncclCommInitRankConfig(Handle* comm, int size, UniqueId id, int rank, Config* config) {
  ENTER();
  host::require_context();
  if (config->magic != 0xcafebeef || config->blocking == 0) return Result::kInvalidArgument;
  *comm = new OpaqueHandle(id.bytes, rank, size);
  return Result::kSuccess;
}

Result ncclCommSplit(Handle comm, int color, int key, Handle* child, Config*) {
  ENTER();
  const Exclusive exclusive(comm);
  struct Choice {
    int color, key;
  } const mine{color, key};
  std::vector<Choice> choices(comm->size);
  const Result result = transfer_on_host(
      comm, routes(comm, kAll, &mine, 0, kAll, choices.data(), sizeof mine, sizeof mine));
  if (result != Result::kSuccess) return result;
  int rank = 0, size = 0;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (choices[peer].color != color) continue;
    ++size;
    rank += std::pair(choices[peer].key, peer) < std::pair(key, comm->rank);
  }
  const std::string name = comm->name + "/" + std::to_string(comm->splits++) + "-";
  *child = color == kNoColor ? nullptr : new OpaqueHandle(name + std::to_string(color), rank, size);
  return Result::kSuccess;
}

Result ncclCommCount(Handle comm, int* size) {
  require_alive(comm);
  *size = comm->size;
  return Result::kSuccess;
}

Result ncclCommUserRank(Handle comm, int* rank) {
  require_alive(comm);
  *rank = comm->rank;
  return Result::kSuccess;
}

Result ncclCommGetAsyncError(Handle comm, Result* error) {
  ENTER();
  require_alive(comm);
  *error = Result{host::enter("async", int(comm->async_error.load()))};
  return Result::kSuccess;
}

Result ncclCommAbort(Handle comm) {
  ENTER();
  comm->aborted = true;
  return end(comm);
}

Result ncclCommDestroy(Handle comm) {
  ENTER();
  const Exclusive exclusive(comm);
  return end(comm);
}

Result ncclGroupStart() {
  ENTER();
  ++depth;
  return Result::kSuccess;
}

Result ncclGroupEnd() {
  ENTER();
  if (depth == 0) return Result::kInvalidUsage;
  return --depth ? Result::kSuccess : launch_group();
}

Result ncclAllReduce(const void* src, void* dst, size_t count, Type type, Op op, Handle comm,
                     Stream stream) {
  ENTER();
  if (comm->size == 1 && src == dst) return Result::kSuccess;
  return reduction(src, dst, count, type, op, kAll, false, comm, stream);
}

Result ncclReduceScatter(const void* src, void* dst, size_t count, Type type, Op op, Handle comm,
                         Stream stream) {
  ENTER();
  return reduction(src, dst, count, type, op, kAll, true, comm, stream);
}

Result ncclReduce(const void* src, void* dst, size_t count, Type type, Op op, int root, Handle comm,
                  Stream stream) {
  ENTER();
  return reduction(src, dst, count, type, op, root, false, comm, stream);
}

Result ncclAllGather(const void* src, void* dst, size_t count, Type type, Handle comm,
                     Stream stream) {
  ENTER();
  src = host::buffer(src, stream);
  dst = host::buffer(dst, stream);
  return collective(comm, stream, count, [=, bytes = count * host::size_of(type)] {
    transfer_in_kernel(comm, routes(comm, kAll, src, 0, kAll, dst, bytes, bytes));
  });
}

Result ncclBroadcast(const void* src, void* dst, size_t count, Type type, int root, Handle comm,
                     Stream stream) {
  ENTER();
  src = host::buffer(src, stream);
  dst = host::buffer(dst, stream);
  return collective(comm, stream, count, [=, bytes = count * host::size_of(type)] {
    transfer_in_kernel(comm, routes(comm, root, src, 0, kAll, dst, 0, bytes));
  });
}

Result ncclSend(const void* src, size_t count, Type type, int peer, Handle comm, Stream stream) {
  ENTER();
  char* data = host::buffer(src, stream);
  return message(comm, stream, {peer, true, data, count * host::size_of(type)});
}

Result ncclRecv(void* dst, size_t count, Type type, int peer, Handle comm, Stream stream) {
  ENTER();
  char* data = host::buffer(dst, stream);
  return message(comm, stream, {peer, false, data, count * host::size_of(type)});
}
}
