#include "bindings/python.h"
#include "cpu/shm/collectives.h"
#include "cpu/shm/fused.h"

namespace tpcomm {
namespace {

using namespace shm;

// Bytes of a region as a Python buffer, which keeps the region mapped.
struct Memory {
  std::shared_ptr<Region> region;
  std::byte* data;
  std::size_t bytes;
};

std::unique_ptr<Team> join(int rank, std::vector<std::string> names, double timeout, bool crowded,
                           std::optional<Ticket> ticket) {
  TeamOptions options{rank, std::move(names), timeout, crowded, check_python_signals};
  return std::make_unique<Team>(std::move(options), ticket);
}

}  // namespace

void bind_shm(py::module_ module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("STEPS_TO_WRAP") = -kFirstCount;

  py::class_<Memory>(module, "Memory", py::buffer_protocol()).def_buffer([](const Memory& memory) {
    return py::buffer_info(reinterpret_cast<std::uint8_t*>(memory.data), memory.bytes);
  });

  py::class_<Team>(module, "Team")
      .def(py::init(&join))
      .def("ticket", [](const Team& team) { return team.ticket(); })
      .def(
          "allocate",
          [](Team& team, const Tensor& like) {
            const auto region = allocate(team, like);
            return Memory{region, region->part(team.rank()), region->part_bytes};
          },
          WithoutGil())
      .def(
          "all_reduce",
          [](Team& team, const Tensor& src, const Tensor& dst, std::string_view op) {
            all_reduce(team, src, dst, parse_reduce_op(op));
          },
          WithoutGil())
      .def("all_gather", &all_gather, WithoutGil())
      .def(
          "reduce_scatter",
          [](Team& team, const Tensor& src, const Tensor& dst, const Parts& parts,
             std::string_view op) { reduce_scatter(team, src, dst, parts, parse_reduce_op(op)); },
          WithoutGil())
      .def("agree", &agree, WithoutGil())
      .def("barrier", &barrier, WithoutGil())
      .def("broadcast", &broadcast, WithoutGil())
      .def("all_to_all", &all_to_all, WithoutGil())
      .def("send", &shm::send, WithoutGil())
      .def("recv", &shm::recv, WithoutGil())
      .def("wait_for_message", &wait_for_message, WithoutGil())
      .def("linear_all_reduce", &linear_all_reduce, WithoutGil())
      .def("all_reduce_add", &all_reduce_add, WithoutGil())
      .def("all_reduce_rms_norm", &all_reduce_rms_norm, WithoutGil())
      .def("fail", [](Team& team, const std::string& why) { team.fail(Failure::kOther, why); })
      .def("is_ahead", &Team::is_ahead)
      .def("has_left", &Team::has_left)
      .def("require_open", &Team::require_open)
      .def("close", [](Team& team) { team.close(); });
}

}  // namespace tpcomm
