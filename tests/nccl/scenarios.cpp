// The native wrapper as a GPU drives it, with ranks as threads: several streams, graphs, and
// failures that race with calls. Built with ThreadSanitizer. The argument names one scenario.
#include <pthread.h>
#include <sys/socket.h>

#include <future>
#include <map>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "../sim/nccl/control.h"
#include "core/errors.h"
#include "nccl/comm.h"

namespace {

using namespace tpcomm;
using namespace tpcomm::nccl;
using namespace std::chrono_literals;

constexpr double kLong = 120, kShort = 1;

const Library library("");  // the stand-in is part of this program
const Driver driver("");

#define EXPECT(condition) \
  if (!(condition)) throw std::logic_error(concat("line ", __LINE__, ": ", #condition))

template <class Error, class Body>
bool throws(const Body& body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void wait_until(const std::function<bool()>& condition) {
  for (const Deadline deadline(30); !condition(); std::this_thread::sleep_for(5ms)) {
    EXPECT(!deadline.passed());
  }
}

// Makes the waits of the thread that sets it end as at Ctrl-C.
thread_local bool ctrl_c = false;
struct Interrupted : std::exception {};
void check_for_ctrl_c() {
  if (ctrl_c) throw Interrupted();
}

// Rank r is on GPU r.
struct Rank {
  Rank(const UniqueId& id, int rank, int size, double timeout)
      : comm(library, driver, id, rank, size, {rank, false, timeout, check_for_ctrl_c}),
        value(rank + 1),
        tensor{&value, DType::kInt64, rank} {}

  Stream stream(int number = 0) { return reinterpret_cast<Stream>(&streams[number]); }
  void reduce(int on = 0) { comm.all_reduce(tensor, tensor, ReduceOp::kSum, stream(on)); }
  std::int64_t result() {
    comm.watchdog().synchronize(stream());
    return value;
  }
  void close() {
    comm.watchdog().release();
    comm.watchdog().wait_until_released(kLong);
  }

  Comm comm;
  std::int64_t value;
  const Tensor tensor;
  char streams[2] = {};
};

// Two ranks that have started, and by default have made their first, blocking, call.
struct Pair {
  explicit Pair(double timeout = kLong, bool connected = true)
      : id(library.unique_id()), a(id, 0, 2, timeout), b(id, 1, 2, kLong) {
    a.comm.watchdog().wait_until_started();
    b.comm.watchdog().wait_until_started();
    if (!connected) return;
    auto other = std::async(std::launch::async, [&] { b.reduce(); });
    a.reduce();
    other.get();
    EXPECT(a.result() == 3 && b.result() == 3);
  }
  ~Pair() {
    a.close();
    b.close();
  }

  const UniqueId id;
  Rank a, b;
};

void calls_return_before_they_run_and_keep_their_order_across_streams() {
  Pair pair;
  for (int call = 0; call < 40; ++call) pair.a.reduce(call % 2);  // alone, so none can finish
  for (int call = 0; call < 40; ++call) pair.b.reduce(call % 3 == 0);
  EXPECT(pair.a.result() == 3LL << 40 && pair.b.result() == 3LL << 40);
}

void the_deadline_is_for_each_call_and_not_for_the_queue() {
  Pair pair(2 * kShort);
  for (int call = 0; call < 12; ++call) pair.a.reduce();
  for (int call = 0; call < 12; ++call) {
    std::this_thread::sleep_for(200ms);
    pair.b.reduce();
  }
  EXPECT(pair.a.result() == 3 << 12);
}

void a_caller_stuck_on_a_full_launch_queue_is_freed_by_the_watchdog() {
  Pair pair(kShort);
  EXPECT(throws<CommTimeoutError>([&] {
    while (true) pair.a.reduce();
  }));
}

void a_graph_replays_while_earlier_calls_are_watched() {
  Pair pair;
  Rank &a = pair.a, &b = pair.b;
  a.reduce(1);  // stays in flight, so the watchdog queries its event during the capture
  host_begin_capture(a.stream());
  a.reduce();
  EXPECT(throws<std::invalid_argument>([&] { a.result(); }));
  for (const int before = host_calls("cuEventQuery"); host_calls("cuEventQuery") == before;) {
    std::this_thread::sleep_for(10ms);
  }
  host_end_capture();
  for (int replay = 0; replay < 3; ++replay) host_replay(a.stream());
  for (int call = 0; call < 4; ++call) b.reduce();
  EXPECT(a.result() == 3 << 4);

  a.comm.watchdog().release();
  a.comm.watchdog().wait_until_released(0.2);  // returns, though the graph keeps NCCL waiting
  host_destroy_graph();
}

void a_stuck_replay_times_out_in_synchronize() {
  Pair pair(kShort);
  host_begin_capture(pair.a.stream());
  pair.a.reduce();
  host_end_capture();
  host_replay(pair.a.stream());
  EXPECT(throws<CommTimeoutError>([&] { pair.a.result(); }));
  host_destroy_graph();
}

// Whenever the end comes, no call may reach a freed handle, and no wrong result may pass as right.
void aborts_and_closes_race_with_calls() {
  std::mt19937 random(0);
  for (int round = 0; round < 40; ++round) {
    Pair pair(kLong, round % 4 < 2);
    const auto work = [](Rank& rank) {
      return throws<CommError>([&] {
        while (true) {
          rank.value = 1;
          for (int call = 0; call < 3; ++call) rank.reduce(call % 2);
          EXPECT(rank.result() == 8);
        }
      });
    };
    auto a = std::async(std::launch::async, work, std::ref(pair.a));
    auto b = std::async(std::launch::async, work, std::ref(pair.b));
    for (Rank* rank : {&pair.a, &pair.b}) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
      Watchdog& watchdog = rank->comm.watchdog();
      if (round % 2) {
        watchdog.fail(std::make_exception_ptr(CommError("aborted")));
      } else {
        watchdog.release();
      }
    }
    EXPECT(a.get() && b.get());
  }
}

void a_dropped_communicator_is_aborted() {
  {
    Rank alone(library.unique_id(), 0, 1, kLong);
    alone.comm.watchdog().wait_until_started();
  }
  wait_until([] { return host_calls("freed") == 1; });
}

// The launch waits for two stuck communicators, and meanwhile no thread gets an answer from the
// driver. So each must be aborted without the driver, and without waiting for the other.
void the_deadline_holds_while_a_first_launch_has_locked_the_context() {
  Pair first(kShort), second(2 * kShort);
  first.a.reduce();
  second.a.reduce();
  const Device gpu(driver, 0, false);
  const Device::Scope scope(gpu);
  host_load_kernel();
  EXPECT(throws<CommTimeoutError>([&] { first.a.result(); }));
  EXPECT(throws<CommTimeoutError>([&] { second.a.result(); }));
}

// No call is in flight, so the only deadline is that of the caller, who waits for the driver.
void a_caller_has_a_deadline_while_a_stuck_replay_keeps_the_context_locked() {
  for (const bool synchronizes : {true, false}) {
    Pair pair(kShort);
    const Stream stream = pair.a.stream();
    host_begin_capture(stream);
    pair.a.reduce();
    host_end_capture();
    host_replay(stream);
    host_destroy_graph();
    const auto first_launch = std::async(std::launch::async, [] {
      const Device gpu(driver, 0, false);
      const Device::Scope scope(gpu);
      host_load_kernel();
    });
    std::this_thread::sleep_for(200ms);  // it takes the lock
    EXPECT(throws<CommTimeoutError>([&] {
      if (!synchronizes) pair.a.reduce();
      pair.a.result();
    }));
  }
}

// The abort comes while the call is past the first check for a failure, and cannot end before the
// graph does.
void a_call_does_not_wait_for_an_abort_that_a_graph_delays() {
  Pair pair;
  const Stream stream = pair.a.stream(1);
  host_begin_capture(stream);
  pair.a.reduce(1);
  host_end_capture();
  host_replay(stream);
  const auto first_launch = std::async(std::launch::async, [] {
    const Device gpu(driver, 0, false);
    const Device::Scope scope(gpu);
    host_load_kernel();
  });
  std::this_thread::sleep_for(200ms);  // it takes the lock
  auto call = std::async(std::launch::async, [&] {
    return throws<CommError>([&] {
      pair.a.reduce();
      pair.a.result();
    });
  });
  std::this_thread::sleep_for(200ms);  // it waits for the driver
  pair.a.comm.watchdog().fail(std::make_exception_ptr(CommError("aborted")));
  const bool ended = call.wait_for(20s) == std::future_status::ready;
  host_destroy_graph();
  EXPECT(ended && call.get());
}

void an_abort_frees_the_handle_once_a_connecting_call_has_left() {
  Pair pair(kShort, false);
  EXPECT(throws<CommTimeoutError>([&] { pair.a.reduce(); }));
  wait_until([] { return host_calls("freed") == 1; });
}

void a_handle_that_a_thread_never_leaves_is_aborted_but_not_freed() {
  Pair pair(kShort, false);
  host_inject("ncclAllReduce", kHang);
  EXPECT(throws<CommTimeoutError>([&] { pair.a.reduce(); }));
  pair.a.comm.watchdog().release();
  pair.a.comm.watchdog().wait_until_released(0.2);
  EXPECT(host_calls("ncclCommAbort") == 1 && host_calls("freed") == 0);
  pair.b.close();
  std::_Exit(0);  // the pair would wait for a's handle
}

// Both ranks sum `known_bytes` of float32. One then makes a call that needs another algorithm, and
// so blocks in NCCL.
void ctrl_c_ends_a_call_that_connects_another_algorithm() {
  struct Case {
    DType dtype;
    ReduceOp op;
    std::int64_t known_bytes, bytes;
  };
  for (const Case& each : {Case{DType::kUInt8, ReduceOp::kSum, 4000, 4000},
                           Case{DType::kFloat32, ReduceOp::kProd, 4000, 4000},
                           Case{DType::kFloat32, ReduceOp::kSum, 2400, 4000},
                           Case{DType::kFloat32, ReduceOp::kSum, 4000, 2400}}) {
    Pair pair(5 * kShort, false);
    const auto reduce = [](Rank& rank, DType dtype, ReduceOp op, std::int64_t bytes) {
      std::vector<float> memory(bytes / 4);
      const std::int64_t length = bytes / size_of(dtype), stride = 1;
      const Tensor x{memory.data(), dtype, rank.comm.device(), 1, &length, &stride};
      rank.comm.all_reduce(x, x, op, rank.stream());
      rank.result();
    };
    const auto known = [&](Rank* rank) {
      reduce(*rank, DType::kFloat32, ReduceOp::kSum, each.known_bytes);
    };
    auto other = std::async(std::launch::async, known, &pair.b);
    known(&pair.a);
    other.get();
    ctrl_c = true;
    EXPECT(throws<Interrupted>([&] { reduce(pair.a, each.dtype, each.op, each.bytes); }));
    ctrl_c = false;
  }
}

// Each foreseen call costs a thread, so they must be few even if no size comes twice.
void a_first_use_is_foreseen_wherever_the_limits_between_algorithms_lie() {
  std::mt19937 random(0);
  for (int round = 0; round < 100; ++round) {
    const std::size_t lower = 1 + random() % 100'000, upper = lower * 2 + random() % lower;
    FirstUse first_use;
    std::set<int> connected;
    int foreseen = 0;
    for (int call = 0; call < 2000; ++call) {
      const std::size_t bytes = random() % (2 * upper);
      const bool may_connect = first_use.note(Usage(Comm::Route::kAllReduce), bytes);
      const bool connects = connected.insert((bytes >= lower) + (bytes >= upper)).second;
      EXPECT(may_connect || !connects);
      foreseen += may_connect;
    }
    EXPECT(foreseen < 150);
  }
}

void closing_during_a_stuck_replay_aborts_it_at_the_deadline() {
  Pair pair(kShort);
  host_begin_capture(pair.a.stream());
  pair.a.reduce();
  host_end_capture();
  host_replay(pair.a.stream(1));
  host_destroy_graph();
  pair.a.comm.watchdog().release();
  pair.a.comm.watchdog().wait_until_released(3 * kShort);
  EXPECT(throws<CommTimeoutError>([&] { pair.a.comm.watchdog().check(); }));
  wait_until([] { return host_calls("freed") == 1; });
}

// Each has a deadline of its own, and the one that leaves first must not take the other's along.
void two_threads_wait_on_the_watchdog_at_once() {
  for (const bool older_leaves : {true, false}) {
    Pair pair(2 * kShort);
    Watchdog& watchdog = pair.a.comm.watchdog();
    std::atomic<int> inside{0};
    std::atomic<bool> may_leave{false};
    const auto wait = [&](Kind kind, bool leaves) {
      bool counted = false;
      return throws<CommTimeoutError>([&] {
        watchdog.wait_on_host(Call(kind), [&] {
          inside += !std::exchange(counted, true);
          return leaves && may_leave;
        });
      });
    };
    auto older = std::async(std::launch::async, wait, Kind::kBarrier, older_leaves);
    wait_until([&] { return inside == 1; });
    auto newer = std::async(std::launch::async, wait, Kind::kSplit, !older_leaves);
    wait_until([&] { return inside == 2; });
    EXPECT(watchdog.longest_wait()->title() == "barrier");
    may_leave = true;
    EXPECT(older.get() == !older_leaves && newer.get() == older_leaves);
    EXPECT(watchdog.longest_wait()->title() == (older_leaves ? "split" : "barrier"));
  }
}

void two_threads_synchronize_at_once() {
  Pair pair;
  pair.a.reduce();
  auto first = std::async(std::launch::async, [&] { return pair.a.result(); });
  auto second = std::async(std::launch::async, [&] { return pair.a.result(); });
  std::this_thread::sleep_for(100ms);
  pair.b.reduce();
  EXPECT(first.get() == 6 && second.get() == 6);
}

// Ranks 0 and 1 share memory, and rank 2 has a socket to each. The tapes go round several times.
void journals_find_the_one_call_that_differs() {
  constexpr std::int64_t kOdd = 5 * Journal::kLead;
  Journal journals[] = {{0, 3, {0, 1}}, {1, 3, {0, 1}}, {2, 3, {2}}};
  for (const int rank : {0, 1}) {
    int ends[2];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    journals[rank].map(1 - rank, journals[1 - rank].ticket());
    journals[rank].connect(2, ends[0]);
    journals[2].connect(rank, ends[1]);
  }
  std::atomic<int> found{0};
  const auto run = [&](int rank) {
    Journal& journal = journals[rank];
    EXPECT(throws<MismatchError>([&] {
      for (std::int64_t number = 1; number <= kOdd; ++number) {
        const std::int64_t length = number + (number == kOdd && rank == 1);
        journal.record(Journal::kCollectives, Call(Kind::kBroadcast).on(DType::kBool, &length, 1));
        while (!journal.may_launch(Journal::kCollectives)) std::this_thread::yield();
      }
      while (journal.first_unsettled(Journal::kCollectives)) std::this_thread::yield();
    }));
    for (++found; found < 3;) throws<MismatchError>([&] { journal.exchange(); });
    return journal.difference()->call.rfind(concat('#', kOdd, ' '), 0) == 0;
  };
  auto a = std::async(std::launch::async, run, 0), b = std::async(std::launch::async, run, 1);
  EXPECT(run(2) && a.get() && b.get());
}

void init_and_split_do_not_run_on_a_small_default_stack() {
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 2 << 20);  // as under `ulimit -s unlimited`
  pthread_setattr_default_np(&small);
  Rank alone(library.unique_id(), 0, 1, kLong);
  alone.comm.watchdog().wait_until_started();
  EXPECT(alone.comm.split({}, alone.stream()) == nullptr);
  alone.close();
}

#define SCENARIO(name) {#name, name}
const std::map<std::string, void (*)()> kScenarios = {
    SCENARIO(calls_return_before_they_run_and_keep_their_order_across_streams),
    SCENARIO(the_deadline_is_for_each_call_and_not_for_the_queue),
    SCENARIO(a_caller_stuck_on_a_full_launch_queue_is_freed_by_the_watchdog),
    SCENARIO(a_graph_replays_while_earlier_calls_are_watched),
    SCENARIO(a_stuck_replay_times_out_in_synchronize),
    SCENARIO(aborts_and_closes_race_with_calls),
    SCENARIO(a_dropped_communicator_is_aborted),
    SCENARIO(the_deadline_holds_while_a_first_launch_has_locked_the_context),
    SCENARIO(a_caller_has_a_deadline_while_a_stuck_replay_keeps_the_context_locked),
    SCENARIO(a_call_does_not_wait_for_an_abort_that_a_graph_delays),
    SCENARIO(an_abort_frees_the_handle_once_a_connecting_call_has_left),
    SCENARIO(a_handle_that_a_thread_never_leaves_is_aborted_but_not_freed),
    SCENARIO(ctrl_c_ends_a_call_that_connects_another_algorithm),
    SCENARIO(a_first_use_is_foreseen_wherever_the_limits_between_algorithms_lie),
    SCENARIO(closing_during_a_stuck_replay_aborts_it_at_the_deadline),
    SCENARIO(two_threads_wait_on_the_watchdog_at_once),
    SCENARIO(two_threads_synchronize_at_once),
    SCENARIO(journals_find_the_one_call_that_differs),
    SCENARIO(init_and_split_do_not_run_on_a_small_default_stack),
};

}  // namespace

int main(int, char** arguments) { kScenarios.at(arguments[1])(); }
