// The baseline of every 64-bit processor: NEON on Arm, SSE2 on x86.
#include "ops.h"

#define FOVEATE_LANES 4
#if defined(__aarch64__)
#define FOVEATE_PANEL_VECTORS 4
#else
#define FOVEATE_PANEL_VECTORS 2
#endif

#include "kernels.h"

const foveate::InstructionSet foveate::kGeneric = instruction_set("generic");
