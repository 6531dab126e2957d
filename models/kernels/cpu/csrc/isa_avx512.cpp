#include "ops.h"

#if defined(__x86_64__)
#define FOVEATE_LANES 16
#define FOVEATE_PANEL_VECTORS 4  // of 32 registers, a tile's sums take 24

FOVEATE_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
#include "kernels.h"
FOVEATE_END_TARGET

foveate::InstructionSet foveate::avx512() { return instruction_set("avx512"); }
#endif
