// The kernels' arguments, and the table of kernels that each instruction set provides.
// Strides count elements. Kernels take and give float32, whatever their arithmetic.
#pragma once
// Every standard header is included here, ahead of any target pragma: an inline function compiled
// for AVX-512 could otherwise be the copy that the linker keeps for all.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "pool.h"
#include "target.h"

namespace foveate {

// The numbering is shared with packing.py and addresses.py.
enum class WeightType : int64_t {
  // Widened to float32. A panel is [depth, panel width].
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kFloat8,
  // For dot-product instructions. A panel is [words, panel width], and a word of 32 bits holds
  // consecutive inputs of one output.
  kInt4Words,
  kInt8Words,
  kBfloat16Words,
};
enum class Activation : int64_t { kNone, kSilu, kGelu, kGeluTanh, kQuickGelu };

// Scales that change along the depth: one for each `size` inputs of each output.
struct GroupScales {
  const void* scales;   // [groups, panels, count, panel width] or null
  const int8_t* zeros;  // the same shape, with int4 weights only
  int64_t size, count;
  WeightType type;  // of the scales
};

// How a product with words of weights narrows its inputs.
struct Narrowing {
  int64_t span;   // inputs that share a scale. The weights' depth is padded to a multiple of it.
  int64_t parts;  // an input is the sum of this many 8-bit numbers, each with its own scale
  // [spans], with int8 weights: the largest Euclidean norm of any output's half of the span.
  const float* norms;
};

constexpr int64_t kMaxSpan = 64;
constexpr int64_t kMaxParts = 3;

// out = activation(x weight^T + bias) + residual. Rows come in groups, each with its own matrix.
struct LinearArgs {
  const float* x;             // [rows, depth]
  const void* weight;         // [groups, panels, ...]
  const float* scales;        // [groups, panels * panel width] or null: one for each output
  const float* bias;          // [panels * panel width] or null
  const float* residual;      // [rows, columns] or null
  float* out;                 // [rows, columns]
  const int64_t* group_ends;  // [groups], or null for one group
  int64_t groups, rows, depth, panels, columns;
  WeightType type;
  Activation activation;
  int64_t gated;  // a panel is half gate, half up: out = activation(gate) * up
  GroupScales grouped;
  Narrowing narrowing;
};

// From [matrices, rows, ...] to the layout of `type`, padded with zeros.
struct PackArgs {
  const uint8_t* source;
  void* out;     // [matrices, panels, depth, panel width]
  float* norms;  // [matrices, panels, spans] for int8 words, or null: see `Narrowing`
  int64_t matrices, rows, row_bytes, row_stride, panels, depth, span;  // the stride is in bytes
  WeightType type;
  int64_t gated;
};

// out = activation(product + x a^T b) + residual, where each row has its own slot's a and b.
struct LoraArgs {
  const float* x;              // [rows, depth]
  const float* a;              // [slots, parts, max_rank, depth]
  const float* b;              // [slots, max_rank, columns]
  const int64_t* ranks;        // [slots, parts]
  const int64_t* part_starts;  // [parts + 1]: each part's columns
  const int64_t* row_slots;    // `slot_stride` between rows. -1 for no adapter.
  const float* residual;       // as `out`, or null
  float* product;              // [rows, columns], overwritten
  float* out;                  // [rows, columns / 2] if gated. Otherwise it may be `product`.
  int64_t rows, depth, columns, slots, parts, max_rank, slot_stride;
  Activation activation;
  int64_t gated;  // the columns are the gate's, and then the up projection's
};

struct NormArgs {
  const float* x;  // [rows, width]
  const float* weight;
  const float* bias;  // null means RMSNorm, otherwise LayerNorm
  float* out;
  int64_t rows, width;
  double eps;
};

struct RotaryArgs {
  const float* qkv;  // [tokens, heads + 2 * kv_heads, head_size]
  const float* cos;  // [tokens, rotary_size / 2]
  const float* sin;
  const int64_t* slots;  // [tokens]
  float* queries;        // [tokens, heads, head_size]
  void* keys;            // [blocks, kv_heads, block_size, head_size]
  void* values;
  const float* query_norm;  // [head_size], or null: RMSNorm weights for each head
  const float* key_norm;
  int64_t tokens, heads, kv_heads, head_size, blocks, block_size;
  double eps;
  int64_t rotary_size;    // the rest of a head is not rotated
  WeightType cache_type;  // float32 or bfloat16
};

struct PackedRotaryArgs {
  float* qkv;        // [tokens, 3, heads, head_size], rotated in place
  const float* cos;  // [tokens, head_size / 2]
  const float* sin;
  int64_t tokens, heads, head_size;
};

struct Paged {
  const void* data;
  int64_t block_stride, head_stride, token_stride, size;
};

struct AttentionArgs {
  const float* queries;  // [tokens, heads, keys.size], `query_stride` between tokens
  int64_t query_stride;
  Paged keys, values;
  float* out;                   // [tokens, heads, values.size]
  const int64_t* query_starts;  // [sequences + 1]
  const int64_t* lengths;       // [sequences]: keys to attend to, including these queries' keys
  // Both are null for a tower: keys are packed as the queries are, and a query sees all of its own.
  const int64_t* block_tables;  // [sequences, table_width]
  const int64_t* key_ends;      // [tokens]: a query sees the keys below this index
  int64_t sequences, table_width, tokens, heads, kv_heads, blocks, block_size;
  int64_t window;  // 0 for none
  double scale;
  WeightType cache_type;  // float32 or bfloat16
  int64_t in_int8;        // a tower's products may use 8-bit integers
};

// Output i is the sum over `taps` pixels from starts[i] on, each times its weight.
struct ResampleArgs {
  const uint8_t* pixels;   // [rows, columns, 3]
  const int32_t* starts;   // [outputs]
  const int32_t* weights;  // [outputs, taps]
  uint8_t* out;            // [rows, outputs, 3] across, and [outputs, columns, 3] down
  int64_t rows, columns, outputs, taps, across;
};

#include "delta_args.h"

struct InstructionSet {
  const char* name;
  int lanes, panel_width;
  void (*linear)(const LinearArgs&, int threads);
  void (*norm)(const NormArgs&, int threads);
  void (*rotate_and_cache)(const RotaryArgs&, int threads);
  void (*attention)(const AttentionArgs&, int threads);
  void (*resample)(const ResampleArgs&, int threads);
  void (*rotate_packed)(const PackedRotaryArgs&, int threads);
  void (*pack)(const PackArgs&, int threads);
  void (*causal_conv)(const ConvArgs&, int threads);
  void (*delta_rule)(const DeltaArgs&, int threads);
  void (*gate)(const GateArgs&, int threads);
  void (*add_lora)(const LoraArgs&, int threads);
  // An extension of a set, such as VNNI, replaces only the fields from here on.
  bool has_short_sums = false;  // see dot.h
  void (*integer_linear)(const LinearArgs&, int threads) = nullptr;
  void (*integer_attention)(const AttentionArgs&, int threads) = nullptr;
  void (*bfloat16_linear)(const LinearArgs&, int threads) = nullptr;
};

// Each is compiled for its own target, so call only those that the processor supports.
InstructionSet baseline();
InstructionSet avx2();
InstructionSet avx2_vnni();
InstructionSet avx512();
InstructionSet avx512_vnni();
InstructionSet avx512_bf16();
InstructionSet amx();
InstructionSet neon_dot();

// Those that this processor supports, best first.
std::vector<InstructionSet> detect_instruction_sets();

}  // namespace foveate
