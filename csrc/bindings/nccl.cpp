#include <cstring>
#include <map>

#include "bindings/python.h"
#include "core/errors.h"
#include "nccl/comm.h"

namespace tpcomm {
namespace {

using nccl::Comm;
using nccl::Journal;
using nccl::Stream;

// Its address stands for a stream on the CPU, where each thread's calls run in order.
thread_local char cpu_stream;

// Any call into NCCL or the driver can block, so all run without the GIL.
template <class Body>
auto on_current_stream(Comm& comm, const Body& body) {
  void* stream = comm.device() == kCpu ? &cpu_stream : current_stream(comm.device());
  const py::gil_scoped_release unlocked;
  return body(static_cast<Stream>(stream));
}

std::unique_ptr<Comm> make_comm(const nccl::Library& library, const nccl::Driver& driver,
                                const std::string& id_bytes, int rank, int size,
                                std::optional<int> device, bool synchronous, double timeout,
                                std::optional<int> max_ctas) {
  nccl::UniqueId id;
  require(id_bytes.size() == sizeof id, "an NCCL id has ", sizeof id, " bytes");
  require(device.value_or(0) >= 0, "a CUDA device's index cannot be negative");
  std::memcpy(&id, id_bytes.data(), sizeof id);
  const py::gil_scoped_release unlocked;
  const Comm::Options options{device.value_or(kCpu), synchronous, timeout, check_python_signals,
                              max_ctas};
  return std::make_unique<Comm>(library, driver, id, rank, size, options);
}

using Operands = std::tuple<Tensor, Tensor, std::optional<Tensor>>;

void coalesced(Comm& comm, std::string_view kind, const std::vector<Operands>& operands,
               std::string_view op, int root) {
  static const std::map<std::string_view, Comm::Route> routes = {
      {"all_reduce", Comm::Route::kAllReduce},
      {"reduce", Comm::Route::kReduce},
      {"reduce_scatter", Comm::Route::kReduceScatter},
      {"all_gather", Comm::Route::kAllGather}};
  require(routes.count(kind), kind, " cannot be coalesced");
  std::vector<Comm::Operands> calls;
  for (const auto& [src, dst, scale] : operands) calls.push_back({src, dst, scale});
  on_current_stream(comm, [&](Stream s) {
    comm.coalesced(routes.at(kind), calls, parse_reduce_op(op), root, s);
  });
}

void bind_launches(py::class_<Comm>& type) {
  using Described = Comm::Described;
  type.def("all_reduce", [](Comm& comm, const Tensor& src, const Tensor& dst, std::string_view op,
                            const Described& call) {
    on_current_stream(comm,
                      [&](Stream s) { comm.all_reduce(src, dst, parse_reduce_op(op), s, call); });
  });
  type.def("reduce_scatter", [](Comm& comm, const Tensor& src, const Tensor& dst,
                                const Parts& parts, std::string_view op, const Described& call) {
    on_current_stream(comm, [&](Stream s) {
      comm.reduce_scatter(src, dst, parts, parse_reduce_op(op), s, call);
    });
  });
  type.def("all_gather", [](Comm& comm, const Tensor& src, const Tensor& dst, const Parts& parts) {
    on_current_stream(comm, [&](Stream s) { comm.all_gather(src, dst, parts, s); });
  });
  type.def("broadcast", [](Comm& comm, const Tensor& x, int root) {
    on_current_stream(comm, [&](Stream s) { comm.broadcast(x, root, s); });
  });
  type.def("all_to_all", [](Comm& comm, const Tensor& src, const Tensor& dst, const Counts& sent,
                            const Counts& received, const Described& call) {
    on_current_stream(comm, [&](Stream s) { comm.all_to_all(src, dst, sent, received, s, call); });
  });
  type.def("send", [](Comm& comm, const Tensor& x, int peer, int tag) {
    on_current_stream(comm, [&](Stream s) { comm.send(x, peer, s, tag); });
  });
  type.def("recv", [](Comm& comm, const Tensor& x, int peer, int tag) {
    on_current_stream(comm, [&](Stream s) { comm.recv(x, peer, s, tag); });
  });
  type.def("coalesced", &coalesced);
  type.def("split", [](Comm& comm, const std::vector<int>& ranks) {
    return on_current_stream(comm, [&](Stream s) { return comm.split(ranks, s); });
  });
  type.def("synchronize", [](Comm& comm) {
    on_current_stream(comm, [&](Stream s) { comm.watchdog().synchronize(s); });
  });
  type.def("follow", [](Comm& comm) {
    on_current_stream(comm, [&](Stream s) { comm.watchdog().follow(s); });
  });
}

void bind_journal(py::module_& module, py::class_<Comm>& comm) {
  py::class_<Journal, std::shared_ptr<Journal>> type(module, "Journal");
  type.attr("LEAD") = Journal::kLead;
  type.def(py::init<int, int, std::vector<int>>());
  type.def("ticket", &Journal::ticket);
  type.def("map", &Journal::map);
  type.def("connect", &Journal::connect);
  type.def("compare_at_once", &Journal::compare_at_once);
  type.def("exchange", &Journal::exchange);
  type.def("unacknowledged", &Journal::unacknowledged);
  type.def("close", &Journal::close);
  type.def("difference", [](const Journal& journal) -> py::object {
    const auto found = journal.difference();
    if (!found) return py::none();
    return py::make_tuple(found->call, found->peer, found->queue != Journal::kCollectives);
  });

  using Queue = std::optional<std::pair<std::string, int>>;
  comm.def("use_journal", [](Comm& comm, std::shared_ptr<Journal> journal, const Queue& queue,
                             std::string rank_name) {
    using Direction = Journal::Direction;
    Journal::Key key = Journal::kCollectives;
    if (queue) key = {queue->first == "send" ? Direction::kSend : Direction::kRecv, queue->second};
    comm.use_journal(std::move(journal), key, std::move(rank_name));
  });
  comm.def("record", &Comm::record, WithoutGil());
  comm.def("settle", &Comm::settle, WithoutGil());
  comm.def("acknowledge", &Comm::acknowledge);
}

void bind_watchdog(py::class_<Comm>& type) {
  type.def(
      "wait_until_started", [](Comm& comm) { comm.watchdog().wait_until_started(); }, WithoutGil());
  type.def("check", [](Comm& comm) { comm.watchdog().check(); });
  type.def("failed", [](Comm& comm) { return comm.watchdog().failed(); });
  type.def("abort", [](Comm& comm, const std::string& reason) {
    comm.watchdog().fail(std::make_exception_ptr(CommError(reason)));
  });
  type.def("calls", [](Comm& comm) { return comm.watchdog().calls(); });
  type.def("longest_wait", [](Comm& comm) -> py::object {
    const std::optional<nccl::Pending> call = comm.watchdog().longest_wait();
    if (!call) return py::none();
    return py::make_tuple(call->number, call->title(), call->waited());
  });
  type.def("has_callers", [](Comm& comm) { return comm.watchdog().has_callers(); });
  type.def("release", [](Comm& comm) { return comm.watchdog().release(); });
  type.def(
      "wait_until_released",
      [](Comm& comm, double grace) { return comm.watchdog().wait_until_released(grace); },
      WithoutGil());
}

}  // namespace

void bind_nccl(py::module_ module) {
  py::class_<nccl::Library>(module, "Library")
      .def(py::init<const std::string&>())
      .def("version", [](const nccl::Library& library) { return library.version(); })
      .def("unique_id", [](const nccl::Library& library) {
        const nccl::UniqueId id = library.unique_id();
        return py::bytes(id.bytes, sizeof id.bytes);
      });
  py::class_<nccl::Driver>(module, "Driver")
      .def(py::init<const std::string&>())
      .def("new_stream", [](const nccl::Driver& driver, int device) {
        require(device >= 0, "a CUDA device's index cannot be negative");
        const py::gil_scoped_release unlocked;
        return reinterpret_cast<std::uintptr_t>(nccl::Device(driver, device, false).new_stream());
      });

  py::class_<Comm> type(module, "Comm");
  type.def(py::init(&make_comm));
  bind_journal(module, type);
  bind_launches(type);
  bind_watchdog(type);
}

}  // namespace tpcomm
