// Instruction sets (ISAs) and run-time dispatch.
//
// A kernel's header declares `template <Isa> void kernel(const KernelArguments&);`. Its source file, listed under
// SIMD_SOURCES in CMakeLists.txt, puts helpers in namespace gmmhm::GMMHM_ISA, defines the template and ends with
// `template void kernel<kIsa>(const KernelArguments&);`. Bindings call it through `dispatch_isa`.
// Such a file must have no dynamically initialised global: its initialiser would also run on CPUs without that ISA.
#pragma once

#include <atomic>
#include <type_traits>

namespace gmmhm {

// Each ISA is a superset of the previous one. The baseline is SSE2 on x86-64 and NEON on AArch64.
enum class Isa { baseline, avx2, avx512 };

inline Isa detect_widest_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

inline std::atomic<Isa>& get_selected_isa() {
  static std::atomic<Isa> isa{detect_widest_isa()};
  return isa;
}

// dispatch_isa([&](auto isa) { kernel<isa>(args); }) calls the instantiation for the selected ISA.
template <class Function>
auto dispatch_isa(Function function) {
#ifdef __x86_64__
  const Isa isa = get_selected_isa();
  if (isa == Isa::avx512) return function(std::integral_constant<Isa, Isa::avx512>{});
  if (isa == Isa::avx2) return function(std::integral_constant<Isa, Isa::avx2>{});
#endif
  return function(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace gmmhm
