#include "cpu/isa.h"

#include <atomic>

#include "core/errors.h"

namespace tpcomm::cpu {
namespace {

constexpr const char* kWithoutExtensions = "avx512f";

std::atomic<Isa> active{supported_isas().back()};
std::atomic<bool> extended{true};

#if defined(TPCOMM_AVX)
const bool has_vnni = __builtin_cpu_supports("avx512vnni");
// The gain was measured on AMD's processors. On Intel's it has not been, and is in doubt.
const bool has_fast_bf16_dot = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
constexpr bool has_vnni = false, has_fast_bf16_dot = false;
#endif

}  // namespace

const char* name_of(Isa isa) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kPortable};
#if defined(TPCOMM_AVX)
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back(Isa::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    isas.push_back(Isa::kAvx512);
  }
#endif
  return isas;
}

Isa active_isa() { return active.load(std::memory_order_relaxed); }

bool uses_vnni() { return has_vnni && extended.load(std::memory_order_relaxed); }
bool uses_bf16_dot() { return has_fast_bf16_dot && extended.load(std::memory_order_relaxed); }

std::vector<const char*> isa_names() {
  std::vector<const char*> names;
  for (Isa isa : supported_isas()) {
    if (isa == Isa::kAvx512) names.push_back(kWithoutExtensions);
    names.push_back(name_of(isa));
  }
  return names;
}

const char* active_isa_name() { return extended ? name_of(active_isa()) : kWithoutExtensions; }

void select_isa(std::string_view name) {
  for (Isa isa : supported_isas()) {
    const bool plain = isa == Isa::kAvx512 && name == kWithoutExtensions;
    if (plain || name == name_of(isa)) {
      extended.store(!plain, std::memory_order_relaxed);
      return active.store(isa, std::memory_order_relaxed);
    }
  }
  std::string choices;
  for (const char* each : isa_names()) choices += concat(choices.empty() ? "" : ", ", each);
  refuse("this processor cannot run instruction set '", name, "': choose from ", choices);
}

}  // namespace tpcomm::cpu
