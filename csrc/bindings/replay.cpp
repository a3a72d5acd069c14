// A list of calls that is built once and run many times. Streaming a model's weights empties the
// caches, so each return to Python between two kernels would start cold.
#include <deque>
#include <functional>
#include <unordered_map>

#include "bindings/python.h"
#include "cpu/matmul.h"
#include "cpu/operands.h"
#include "cpu/shm/collectives.h"
#include "cpu/shm/fused.h"

namespace tpcomm {
namespace {

// Each method appends one call on its tensors' memory. One that returns false has no code for its
// operands, and has appended nothing.
class CallList {
 public:
  using Object = py::object;
  using Norm = std::pair<Object, float>;
  using StoredWeight = std::pair<Object, std::string>;

  bool norm_linear(Object x, Norm norm, StoredWeight weight, Object bias, bool gated, Object out) {
    const auto op = cpu::describe_norm_linear(keep(x), keep(norm.first), norm.second, keep(weight),
                                              keep_optional(bias), gated, keep(out));
    return op && append([op = *op](int threads) {
             cpu::dispatch([&](auto isa) { cpu::norm_linear<isa.value>(op, threads); });
           });
  }

  bool cached_attention(Object qkv, Object cache, Object rotary, Object positions,
                        std::int64_t heads, std::int64_t group, std::int64_t skipped,
                        std::optional<std::pair<Norm, Norm>> norms, Object out) {
    std::optional<cpu::HeadNorms> kept;
    if (norms) kept = {keep(norms->first), keep(norms->second)};
    const auto op = cpu::describe_attention(keep(qkv), keep(cache), keep(rotary), keep(positions),
                                            {heads, group, skipped}, kept, keep(out));
    return op && append([op = *op](int threads) { cpu::run_attention(op, threads); });
  }

  bool embedding(Object ids, StoredWeight weight, std::int64_t first_id, std::int64_t vocabulary,
                 Object out) {
    const auto op =
        cpu::describe_embedding(keep(ids), keep(weight), first_id, vocabulary, keep(out));
    return op && append([op = *op](int) { cpu::run_embedding(op); });
  }

  // The collectives check their operands as they run, before they communicate.

  bool all_reduce(Object team, Object x) {
    return append([&team = keep_team(team), x = keep(x)](int) {
      shm::all_reduce(team, x, x, ReduceOp::kSum);
    });
  }

  bool linear_all_reduce(Object team, Object x, StoredWeight weight, Object bias, Object residual,
                         Object out) {
    return append([&team = keep_team(team), x = keep(x), weight = keep(weight),
                   bias = keep_optional(bias), residual = keep_optional(residual),
                   out = keep(out)](int threads) {
      shm::linear_all_reduce(team, x, weight, bias, residual, out, threads);
    });
  }

  // For a step that has no native code. It must not resize or replace the memory of a listed
  // tensor.
  bool python(py::function function) {
    owned_.push_back(function);
    return append([function = py::handle(function)](int) {
      const py::gil_scoped_acquire locked;
      function();
    });
  }

  // False, having done nothing, if a tensor has been given other memory, or another shape or dtype.
  bool run(int threads) {
    cpu::require_threads(threads);
    for (const Kept& each : kept_) {
      if (!still_describes(each.tensor, each.object)) return false;
    }
    sealed_ = true;
    const py::gil_scoped_release unlocked;
    for (const auto& call : calls_) call(threads);
    return true;
  }

 private:
  struct Kept {
    Object object;
    Tensor tensor;  // its shape and strides point into `sizes`
    std::vector<std::int64_t> sizes;
  };

  bool append(std::function<void(int threads)> call) {
    require(!sealed_, "a list of calls cannot grow once it has run");
    calls_.push_back(std::move(call));
    return true;
  }

  Tensor keep(const Object& object) {
    if (const auto known = by_object_.find(object.ptr()); known != by_object_.end()) {
      return known->second->tensor;
    }
    Tensor tensor;
    if (!borrow_tensor(object, tensor)) throw py::type_error("expected a tensor");
    std::vector<std::int64_t> sizes(tensor.shape, tensor.shape + tensor.ndim);
    sizes.insert(sizes.end(), tensor.strides, tensor.strides + tensor.ndim);
    Kept& kept = kept_.emplace_back(Kept{object, tensor, std::move(sizes)});
    kept.tensor.shape = kept.sizes.data();
    kept.tensor.strides = kept.sizes.data() + tensor.ndim;
    by_object_[object.ptr()] = &kept;
    return kept.tensor;
  }

  std::optional<Tensor> keep_optional(const Object& object) {
    return object.is_none() ? std::nullopt : std::optional(keep(object));
  }
  cpu::Norm keep(const Norm& norm) { return {keep(norm.first), norm.second}; }
  Weight keep(const StoredWeight& weight) {
    return {keep(weight.first), parse_weight_format(weight.second)};
  }
  shm::Team& keep_team(const Object& team) {
    if (!py::isinstance<shm::Team>(team)) throw py::type_error("expected a team");
    return owned_.emplace_back(team).cast<shm::Team&>();
  }

  std::deque<Kept> kept_;
  std::unordered_map<PyObject*, const Kept*> by_object_;
  std::vector<Object> owned_;
  std::vector<std::function<void(int)>> calls_;
  bool sealed_ = false;
};

}  // namespace

void bind_replay(py::module_ module) {
  py::class_<CallList>(module, "CallList")
      .def(py::init())
      .def("norm_linear", &CallList::norm_linear)
      .def("cached_attention", &CallList::cached_attention)
      .def("embedding", &CallList::embedding)
      .def("all_reduce", &CallList::all_reduce)
      .def("linear_all_reduce", &CallList::linear_all_reduce)
      .def("python", &CallList::python)
      .def("run", &CallList::run);
}

}  // namespace tpcomm
