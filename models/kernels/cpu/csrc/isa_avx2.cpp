#include "ops.h"

#if defined(__x86_64__)
#define FOVEATE_LANES 8
#define FOVEATE_PANEL_VECTORS 2  // of 16 registers, a tile's sums take 12

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif
#include "kernels.h"
#if defined(__clang__)
#pragma clang attribute pop
#endif

const foveate::InstructionSet foveate::kAvx2 = instruction_set("avx2");
#endif
