// Run-time choice of instruction set.
//
// A kernel is declared as `template <Isa> void f(...)`. Its source in kernels/ is compiled once
// for each instruction set, and defines `template <> void f<kIsa>(...)`, with everything else in
// an unnamed namespace so that the linker cannot swap one build's helper for another's.
#pragma once

#include <string_view>
#include <type_traits>
#include <vector>

namespace tpcomm::cpu {

enum class Isa { kPortable, kAvx2, kAvx512 };

const char* name_of(Isa isa);
std::vector<Isa> supported_isas();  // narrowest first

// The widest supported one, unless select_isa chose another.
Isa active_isa();

// Instructions that only some processors with AVX-512 have. The kernels of that build ask here.
bool uses_vnni();
bool uses_bf16_dot();

// What select_isa takes: the instruction sets, and "avx512f" for AVX-512 without those two.
std::vector<const char*> isa_names();
const char* active_isa_name();
void select_isa(std::string_view name);

// dispatch([&](auto isa) { f<isa.value>(...); });
template <class Body>
decltype(auto) dispatch(Body&& body) {
#if defined(TPCOMM_AVX)
  const Isa isa = active_isa();
  if (isa == Isa::kAvx512) return body(std::integral_constant<Isa, Isa::kAvx512>{});
  if (isa == Isa::kAvx2) return body(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  return body(std::integral_constant<Isa, Isa::kPortable>{});
}

}  // namespace tpcomm::cpu
