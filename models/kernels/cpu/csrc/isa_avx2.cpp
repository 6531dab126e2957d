#include "ops.h"

#if defined(__x86_64__)
#define FOVEATE_LANES 8
#define FOVEATE_PANEL_VECTORS 2  // of 16 registers, a tile's sums take 12

FOVEATE_TARGET("avx2,fma,f16c")
#include "kernels.h"
FOVEATE_END_TARGET

foveate::InstructionSet foveate::avx2() { return instruction_set("avx2"); }
#endif
