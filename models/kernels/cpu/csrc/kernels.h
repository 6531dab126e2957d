// The kernels, written once over a vector of FOVEATE_LANES floats. Each isa_*.cpp compiles this
// file for its own target.
namespace foveate {
namespace {

// clang-format off: each builds on those before it
#include "simd.h"
#include "tile.h"
#include "linear.h"
#include "rowwise.h"
#include "attention.h"
#include "resample.h"
// clang-format on

constexpr InstructionSet instruction_set(const char* name) {
  return {name, kLanes, kPanel, linear, norm, rotate_and_cache, attention, resample, rotate_packed};
}

}  // namespace
}  // namespace foveate
