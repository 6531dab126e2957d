// The kernels, written once over a vector of FOVEATE_LANES floats. Each base instruction set
// compiles this file for its own target.
#include "integer_kernels.h"

namespace foveate {
namespace {

// clang-format off: each builds on those before it
#include "linear.h"
#include "rowwise.h"
#include "attention.h"
#include "decode_attention.h"
#include "resample.h"
#include "pack.h"
#include "delta.h"
#include "lora.h"
// clang-format on

InstructionSet instruction_set(const char* name) {
  return with_integer_kernels(name, {
      name, kLanes, kPanel, linear, norm, rotate_and_cache, attention, resample, rotate_packed,
      pack, causal_conv, delta_rule, gate, add_lora,
  });
}

}  // namespace
}  // namespace foveate
