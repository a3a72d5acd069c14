// The description of a call, and the wording and the classes of errors, for Python.
#include <algorithm>
#include <iterator>

#include "bindings/python.h"
#include "core/blame.h"
#include "core/errors.h"

namespace tpcomm {
namespace {

using namespace py::literals;

// In the orders of `Failure` and `RankStatus::State`.
constexpr std::string_view kErrorNames[] = {"CommTimeoutError", "MismatchError", "CommError",
                                            "PeerLostError"};
constexpr std::string_view kStateNames[] = {"open",   "silent",      "dead",
                                            "closed", "interrupted", "failed"};

using FailureFields = std::pair<std::string, std::string>;  // the error's class and its message

template <class Enum, class Names>
Enum parse_among(const Names& names, std::string_view name) {
  const auto found = std::find(std::begin(names), std::end(names), name);
  require(found != std::end(names), "unknown name '", name, "'");
  return static_cast<Enum>(found - std::begin(names));
}

Verdict verdict_of(const FailureFields& fields) {
  return {parse_among<Failure>(kErrorNames, fields.first), fields.second};
}

py::object class_of(Failure failure) {
  return py::module_::import("tpcomm.errors").attr(kErrorNames[static_cast<int>(failure)].data());
}

py::object error_of(const std::optional<Verdict>& verdict) {
  return verdict ? class_of(verdict->failure)(verdict->message) : py::none();
}

void translate_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CommError& error) {
    py::set_error(class_of(error.failure()), error.what());
  }
}

RankStatus make_status(int rank, std::string name, std::string_view state, bool absent,
                       std::string last_call, std::string call, bool differs,
                       const std::optional<FailureFields>& failure) {
  RankStatus status{rank, std::move(name), std::move(call)};
  status.state = parse_among<RankStatus::State>(kStateNames, state);
  status.absent = absent;
  status.differs = differs;
  status.last_call = std::move(last_call);
  if (failure) status.failure = verdict_of(*failure);
  return status;
}

Call make_call(std::string_view name, py::handle dtype, const std::optional<Counts>& shape,
               std::optional<std::string_view> op, std::optional<int> rank,
               const std::optional<Parts>& parts, int tag) {
  Call call(parse_kind(name));
  if (!dtype.is_none()) {
    const std::string text = py::str(dtype);  // such as "torch.float32"
    const DType type = parse_dtype(std::string_view(text).substr(text.find('.') + 1));
    require(shape || parts, "a call on a tensor needs its shape or its parts");
    parts ? call.on(type, *parts) : call.on(type, shape->data(), shape->size());
  }
  if (op) call.with(parse_reduce_op(*op));
  if (rank) call.with_rank(*rank);
  return call.with_tag(tag);
}

}  // namespace

void bind_calls(py::module_ module) {
  py::register_local_exception_translator(translate_errors);

  const py::none none;
  py::class_<Call>(module, "Call")
      .def(py::init(&make_call), "name"_a, "dtype"_a = none, "shape"_a = none, "op"_a = none,
           "rank"_a = none, "parts"_a = none, "tag"_a = 0)
      .def_property_readonly("digest", &Call::digest)
      .def("numbered",
           [](Call call, std::uint64_t number) { return concat(call.numbered(number)); })
      .def("__str__", [](const Call& call) { return concat(call); });

  py::class_<RankStatus>(module, "RankStatus").def(py::init(&make_status));
  module.def("blame", [](const RankStatus& own, const std::vector<RankStatus>& others,
                         double timeout) { return error_of(blame(own, others, timeout)); });
  module.def("mismatch", [](std::vector<RankStatus> ranks) { return error_of(mismatch(ranks)); });
  module.def("miscount", [](std::string call, std::string sender, std::int64_t sent,
                            std::string receiver, std::int64_t expected) {
    return error_of(miscount(call, sender, sent, receiver, expected));
  });
  module.def("two_threads",
             [](std::string name, std::string call) { return error_of(two_threads(name, call)); });
  module.def("failed_earlier", [](const FailureFields& first) {
    return error_of(failed_earlier(verdict_of(first)));
  });
}

}  // namespace tpcomm
