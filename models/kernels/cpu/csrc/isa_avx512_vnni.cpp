// AVX-512 with 8-bit dot products, and the two sets that extend it: BF16, and then AMX.
#include "ops.h"

#if defined(__x86_64__)
#define FOVEATE_LANES 16
#define FOVEATE_PANEL_VECTORS 4
#define FOVEATE_DOT_PRODUCTS

FOVEATE_TARGET("avx512vnni,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
#include "integer_kernels.h"
FOVEATE_END_TARGET

foveate::InstructionSet foveate::avx512_vnni() {
  return with_integer_kernels("avx512-vnni", avx512());
}
#endif

#if FOVEATE_RECENT_X86
// The target has no BF16 or AMX until here, so the code above cannot use them.
FOVEATE_TARGET("avx512bf16,avx512vnni,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
namespace foveate {
namespace {
#include "bfloat16_linear.h"
}  // namespace
}  // namespace foveate
FOVEATE_END_TARGET

foveate::InstructionSet foveate::avx512_bf16() {
  InstructionSet set = avx512_vnni();
  set.name = "avx512-bf16";
  set.bfloat16_linear = bfloat16_linear<multiply_pairs<>>;
  return set;
}

FOVEATE_TARGET(
    "amx-tile,amx-int8,amx-bf16,avx512bf16,avx512vnni,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,"
    "f16c")
namespace foveate {
namespace {
#include "amx.h"
}  // namespace
}  // namespace foveate
FOVEATE_END_TARGET

foveate::InstructionSet foveate::amx() {
  InstructionSet set = avx512_vnni();
  set.name = "amx";
  set.integer_linear = integer_linear<TileProducts>;
  set.bfloat16_linear = bfloat16_linear<multiply_pairs_in_tiles>;
  return set;
}
#endif
