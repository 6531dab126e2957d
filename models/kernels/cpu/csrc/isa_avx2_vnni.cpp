// AVX2 with 8-bit dot products, as on Intel's laptop and desktop processors since Alder Lake.
#include "ops.h"

#if FOVEATE_RECENT_X86
#define FOVEATE_LANES 8
#define FOVEATE_PANEL_VECTORS 2
#define FOVEATE_DOT_PRODUCTS

FOVEATE_TARGET("avxvnni,avx2,fma,f16c")
#include "integer_kernels.h"
FOVEATE_END_TARGET

foveate::InstructionSet foveate::avx2_vnni() { return with_integer_kernels("avx2-vnni", avx2()); }
#endif
