// The arguments of the gated delta-net's kernels. ops.h includes this file.
#pragma once

constexpr int64_t kNoSlot = -1, kPreviousToken = -2;  // as in kernels/delta_slots.py

struct StateBatch {
  const int64_t* reads;   // [tokens]: the slot of the state before each token
  const int64_t* writes;  // [tokens]: the slot for the state after it
  int64_t tokens, slots;
};

struct ConvArgs {
  const float* x;       // [tokens, channels]
  const float* weight;  // [taps, channels]
  float* cache;         // [slots, taps - 1, channels]
  float* out;
  StateBatch batch;
  int64_t channels, taps;
  Activation activation;
};

struct DeltaArgs {
  const float* qkv;    // [tokens, 2 * key_heads * key_size + heads * value_size]
  const float* gates;  // [tokens, 2, heads]: b, then a
  const float* rates;  // [heads]
  const float* biases;
  float* cache;  // [slots, heads, key_size, value_size]
  float* out;    // [tokens, heads, value_size]
  StateBatch batch;
  int64_t heads, key_heads, key_size, value_size;
};

// out = x * sigmoid(gates) + residual, or with silu in place of the sigmoid.
struct GateArgs {
  const float* x;         // [rows, width]
  const float* gates;     // [rows, gate_width], or null
  const float* residual;  // or null
  float* out;
  int64_t rows, width, gate_width, silu;
};
