// The kernels on 8-bit integers. A set that only adds dot products compiles no more than these.
namespace foveate {
namespace {

// clang-format off: each builds on those before it
#include "simd.h"
#include "tile.h"
#include "product.h"
#include "dot.h"
#include "narrow.h"
#include "integer_linear.h"
#include "integer_attention.h"
// clang-format on

inline InstructionSet with_integer_kernels(const char* name, InstructionSet set) {
  set.name = name;
  set.has_short_sums = kShortSums;
  set.integer_linear = integer_linear<VectorProducts>;
  set.integer_attention = integer_attention;
  return set;
}

}  // namespace
}  // namespace foveate
