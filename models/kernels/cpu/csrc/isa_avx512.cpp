#include "ops.h"

#if defined(__x86_64__)
#define FOVEATE_LANES 16
#define FOVEATE_PANEL_VECTORS 4  // of 32 registers, a tile's sums take 24

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
#endif
#include "kernels.h"
#if defined(__clang__)
#pragma clang attribute pop
#endif

const foveate::InstructionSet foveate::kAvx512 = instruction_set("avx512");
#endif
