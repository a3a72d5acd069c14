#include "bindings/python.h"
#include "cuda/tuning.h"

#ifdef TPCOMM_CUDA_ARCHS
#include "cuda/decode/decode.h"
#include "cuda/peer/peers.h"

namespace tpcomm {
namespace {

using namespace py::literals;
using cuda::DecodeKernels;
using cuda::Geometry;
using cuda::Peers;
using MaybeTensor = std::optional<Tensor>;

// Calls `method` on torch's current stream. A launch waits when that stream's queue is full.
template <class Kernels, class Method, class... Arguments>
auto launch(Kernels& kernels, Method method, bool early, const Arguments&... arguments) {
  const auto stream = static_cast<cudaStream_t>(current_stream(kernels.device()));
  const py::gil_scoped_release released;
  return (kernels.*method)(arguments..., cuda::Queue(stream, early));
}

void bind_launches(py::class_<Peers>& peers) {
  const py::arg_v not_early = "early"_a = false;
  peers.def(
      "all_reduce",
      [](Peers& self, const Tensor& src, const Tensor& dst, std::string op, bool early) {
        return launch(self, &Peers::all_reduce, early, src, dst, parse_reduce_op(op));
      },
      "src"_a, "dst"_a, "op"_a, not_early);
  peers.def(
      "linear_all_reduce",
      [](Peers& self, const Tensor& x, const Weight& weight, const MaybeTensor& bias,
         const MaybeTensor& residual, const Tensor& out, bool early) {
        return launch(self, &Peers::linear_all_reduce, early, x, weight, bias, residual, out);
      },
      "x"_a, "weight"_a, "bias"_a, "residual"_a, "out"_a, not_early);
  peers.def("all_reduce_rms_norm",
            [](Peers& self, const Tensor& x, const Tensor& residual, const Tensor& weight,
               float eps, const Tensor& normed, const Tensor& new_residual) {
              return launch(self, &Peers::all_reduce_rms_norm, false, x, residual, weight, eps,
                            normed, new_residual);
            });
}

py::object report_of(Peers& peers) {
  const auto report = peers.report();
  if (!report) return py::none();
  py::list ranks;
  for (const auto& [absent, differs, call] : report->ranks) {
    ranks.append(py::make_tuple(absent, differs, call));
  }
  return py::make_tuple(ranks, report->aborted, report->timeout);
}

void bind_peers(py::module_ module) {
  py::class_<Geometry>(module, "Geometry", py::module_local())
      .def(py::init(&cuda::default_geometry), "device"_a, "size"_a, "ranks_on_device"_a = 1)
      .def_readwrite("blocks", &Geometry::blocks)
      .def_readwrite("threads", &Geometry::threads)
      .def_readwrite("slot_bytes", &Geometry::slot_bytes)
      .def_readwrite("one_shot_bytes", &Geometry::one_shot_bytes)
      .def_readwrite("one_trip_bytes", &Geometry::one_trip_bytes);

  // Lambdas, because with a member pointer pybind11 takes None for `self`.
  py::class_<Peers> peers(module, "Peers", py::module_local());
  peers.def(py::init<int, int, int, double, Geometry, std::uint64_t>(), "device"_a, "rank"_a,
            "size"_a, "timeout"_a, "geometry"_a, "calls_made"_a = 0);
  peers.def("set_timeout", [](Peers& self, double timeout) { self.set_timeout(timeout); });
  peers.def("export_handle", [](Peers& self) { return py::bytes(self.export_handle()); });
  peers.def(
      "connect",
      [](Peers& self, const std::vector<std::string>& handles) { self.connect(handles); },
      WithoutGil());
  peers.def_static("connect_in_process", &Peers::connect_in_process);
  peers.def("report", &report_of);
  peers.def("abort", [](Peers& self) { self.abort(); });
  peers.def("close", [](Peers& self) { self.close(); }, WithoutGil());
  peers.def("disconnect", [](Peers& self) { return self.disconnect(); }, WithoutGil());
  peers.def("free", [](Peers& self) { self.free(); }, WithoutGil());
  bind_launches(peers);
}

void bind_decode_kernels(py::module_ module) {
  using NormArgument = std::pair<Tensor, float>;
  py::class_<DecodeKernels> kernels(module, "DecodeKernels", py::module_local());
  kernels.def(py::init([](int device, int most_multiprocessors, int most_threads) {
                const auto [multiprocessors, threads] = cuda::size_of_device(device);
                return DecodeKernels(device, {std::min(multiprocessors, most_multiprocessors),
                                              std::min(threads, most_threads)});
              }),
              "device"_a, "most_multiprocessors"_a = INT_MAX, "most_threads"_a = INT_MAX,
              WithoutGil());
  kernels.def("launches_early", [](DecodeKernels& self) { return self.launches_early(); });
  kernels.def("widen", [](DecodeKernels& self, const Weight& weight, const Tensor& out) {
    return launch(self, &DecodeKernels::widen, false, weight, out);
  });
  kernels.def("swiglu", [](DecodeKernels& self, const Tensor& gate_up, const Tensor& out) {
    return launch(self, &DecodeKernels::swiglu, false, gate_up, out);
  });
  kernels.def("scratch_bytes", [](DecodeKernels& self) { return self.scratch_bytes(); });
  kernels.def("norm_linear",
              [](DecodeKernels& self, const Tensor& x, const MaybeTensor& scale, float eps,
                 const Weight& weight, const MaybeTensor& bias, bool gated,
                 const MaybeTensor& residual, const Tensor& out, bool early) {
                return launch(self, &DecodeKernels::norm_linear, early, x, scale, eps, weight, bias,
                              gated, residual, out);
              });
  kernels.def(
      "cached_attention",
      [](DecodeKernels& self, const Tensor& qkv, const Tensor& cache, const Tensor& rotary,
         const Tensor& positions, std::int64_t heads, std::int64_t group, std::int64_t skipped,
         const std::optional<std::pair<NormArgument, NormArgument>>& given_norms,
         const Tensor& scratch, const Tensor& arrivals, const Tensor& out, bool early) {
        std::optional<cuda::HeadNorms> norms;
        if (given_norms) {
          const auto& [q, k] = *given_norms;
          norms = {q.first, k.first, q.second, k.second};
        }
        return launch(self, &DecodeKernels::cached_attention, early, qkv, cache, rotary, positions,
                      QueryHeads{heads, group, skipped}, norms,
                      cuda::AttentionWorkspace{scratch, arrivals}, out);
      });
}

}  // namespace

void bind_cuda(py::module_ module) {
  module.attr("WIDENED_BYTES") = cuda::tuning::kWidenedBytes;
  module.def("archs", [] { return py::str(TPCOMM_CUDA_ARCHS).attr("split")(); });
  bind_peers(module);
  bind_decode_kernels(module);
}

}  // namespace tpcomm

#else

void tpcomm::bind_cuda(py::module_ module) {
  module.attr("WIDENED_BYTES") = cuda::tuning::kWidenedBytes;
  module.def("archs", [] { return py::list(); });
}

#endif
