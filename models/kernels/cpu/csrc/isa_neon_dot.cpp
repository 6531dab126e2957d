// NEON with 8-bit dot products, as on Graviton 2 and later, and on Apple's processors.
#include "ops.h"

#if FOVEATE_ARM_DOT
#define FOVEATE_LANES 4
#define FOVEATE_PANEL_VECTORS 4
#define FOVEATE_DOT_PRODUCTS

#if defined(__ARM_FEATURE_DOTPROD)
#include "integer_kernels.h"
#else
#if defined(__clang__)
FOVEATE_TARGET("dotprod")
#else
FOVEATE_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "integer_kernels.h"
FOVEATE_END_TARGET
#endif

foveate::InstructionSet foveate::neon_dot() { return with_integer_kernels("neon-dot", baseline()); }
#endif
