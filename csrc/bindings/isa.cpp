#include "cpu/isa.h"

#include <cstdlib>

#include "bindings/python.h"

namespace tpcomm {

void bind_isa(py::module_ module) {
  if (const char* name = std::getenv("TPCOMM_CPU_ISA"); name && *name) cpu::select_isa(name);
  module.def("cpu_isa", &cpu::active_isa_name);
  module.def("select_cpu_isa", &cpu::select_isa, py::arg("name"));
  module.def("supported_cpu_isas", &cpu::isa_names);
}

}  // namespace tpcomm
