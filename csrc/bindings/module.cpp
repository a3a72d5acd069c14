#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "bindings/python.h"
#include "core/deadline.h"

namespace tpcomm {
namespace {

double running_seconds() {
  return std::chrono::duration<double>(RunningClock::now().time_since_epoch()).count();
}

// Turns an exit status of 0 into 1. Python's exit handlers can neither read nor set the status, but
// those of the C library, which run after them, can.
void fail_at_exit() {
  const auto replace_success = [](int status, void*) {
    if (status != 0) return;
    std::fflush(nullptr);
    _exit(EXIT_FAILURE);
  };
  on_exit(replace_success, nullptr);
}

}  // namespace

void check_python_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace tpcomm

PYBIND11_MODULE(_C, module) {
  using namespace tpcomm;
  module.def("running_seconds", &running_seconds);
  module.def("fail_at_exit", &fail_at_exit);
  bind_tensor(module);
  bind_calls(module.def_submodule("calls"));
  bind_isa(module);
  bind_shm(module.def_submodule("shm"));
  bind_shortcuts(module.attr("shm"));
  bind_kernels(module.def_submodule("kernels"));
  bind_lean(module.def_submodule("lean"));
  bind_replay(module.def_submodule("replay"));
  bind_nccl(module.def_submodule("nccl"));
  bind_cuda(module.def_submodule("cuda"));
}
