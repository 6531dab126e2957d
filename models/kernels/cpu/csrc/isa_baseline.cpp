// What every 64-bit processor has: NEON on Arm, SSE2 on x86.
#include "ops.h"

#define FOVEATE_LANES 4
#if defined(__aarch64__)
#define FOVEATE_PANEL_VECTORS 4  // of 32 registers, a tile's sums take 24
constexpr char kName[] = "neon";
#else
#define FOVEATE_PANEL_VECTORS 2
constexpr char kName[] = "generic";
#endif

#include "kernels.h"

foveate::InstructionSet foveate::baseline() { return instruction_set(kName); }
