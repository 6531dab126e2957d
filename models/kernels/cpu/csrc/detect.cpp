// Finds the instruction sets that the processor has and the operating system allows.
#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace foveate {
namespace {

#if FOVEATE_RECENT_X86
// Linux kills a process that uses the tiles without asking. One request covers all its threads.
bool request_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// Compilers differ in which of these `__builtin_cpu_supports` knows.
struct RecentFeatures {
  bool avx_vnni = false, avx512_bf16 = false, amx = false;

  RecentFeatures() {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
    amx = (edx >> 22 & 1) && (edx >> 24 & 1) && (edx >> 25 & 1);  // BF16, TILE and INT8
    if (eax < 1 || !__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx)) return;
    avx_vnni = eax >> 4 & 1;
    avx512_bf16 = eax >> 5 & 1;
  }
};
#endif

#if FOVEATE_ARM_DOT
bool has_dot_products() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();  // its answers include whether the system saves the wide registers
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#if FOVEATE_RECENT_X86
  const RecentFeatures recent;
  if (has_vnni && recent.avx512_bf16 && recent.amx && request_tiles()) found.push_back(amx());
  if (has_vnni && recent.avx512_bf16) found.push_back(avx512_bf16());
#endif
  if (has_vnni) found.push_back(avx512_vnni());
  if (has_avx512) found.push_back(avx512());
#if FOVEATE_RECENT_X86
  if (has_avx2 && recent.avx_vnni) found.push_back(avx2_vnni());
#endif
  if (has_avx2) found.push_back(avx2());
#elif FOVEATE_ARM_DOT
  if (has_dot_products()) found.push_back(neon_dot());
#endif
  found.push_back(baseline());
  return found;
}

}  // namespace foveate
