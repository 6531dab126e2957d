// The kernels' arguments, and the table of kernels that each instruction set provides.
// Strides count elements. All of a model's arithmetic is float32.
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
#endif

#include "pool.h"

namespace foveate {

// The numbering is shared with ops.py.
enum class WeightType : int64_t { kFloat32, kBfloat16, kFloat16, kInt8 };
enum class Activation : int64_t { kNone, kSilu, kGelu, kGeluTanh, kQuickGelu };

// out = activation(x weight^T + bias) + residual. Rows come in groups, each with its own matrix.
struct LinearArgs {
  const float* x;             // [rows, depth]
  const void* weight;         // [groups, panels, depth, panel width]
  const float* scales;        // [groups, panels * panel width] with int8 weights, otherwise null
  const float* bias;          // [panels * panel width] or null
  const float* residual;      // [rows, columns] or null
  float* out;                 // [rows, columns]
  const int64_t* group_ends;  // [groups], or null for one group
  int64_t groups, rows, depth, panels, columns;
  WeightType type;
  Activation activation;
  int64_t gated;  // a panel is half gate, half up: out = activation(gate) * up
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
  const float* cos;  // [tokens, head_size / 2]
  const float* sin;
  const int64_t* slots;  // [tokens]
  float* queries;        // [tokens, heads, head_size]
  float* keys;           // [blocks, kv_heads, block_size, head_size]
  float* values;
  const float* query_norm;  // [head_size], or null: RMSNorm weights for each head
  const float* key_norm;
  int64_t tokens, heads, kv_heads, head_size, blocks, block_size;
  double eps;
};

struct PackedRotaryArgs {
  float* qkv;        // [tokens, 3, heads, head_size], rotated in place
  const float* cos;  // [tokens, head_size / 2]
  const float* sin;
  int64_t tokens, heads, head_size;
};

struct Paged {
  const float* data;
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
};

// Output i is the sum over `taps` pixels from starts[i] on, each times its weight.
struct ResampleArgs {
  const uint8_t* pixels;   // [rows, columns, 3]
  const int32_t* starts;   // [outputs]
  const int32_t* weights;  // [outputs, taps]
  uint8_t* out;            // [rows, outputs, 3] across, and [outputs, columns, 3] down
  int64_t rows, columns, outputs, taps, across;
};

struct InstructionSet {
  const char* name;
  int lanes, panel_width;
  void (*linear)(const LinearArgs&, int threads);
  void (*norm)(const NormArgs&, int threads);
  void (*rotate_and_cache)(const RotaryArgs&, int threads);
  void (*attention)(const AttentionArgs&, int threads);
  void (*resample)(const ResampleArgs&, int threads);
  void (*rotate_packed)(const PackedRotaryArgs&, int threads);
};

extern const InstructionSet kGeneric;
#if defined(__x86_64__)
extern const InstructionSet kAvx2, kAvx512;
#endif

}  // namespace foveate
