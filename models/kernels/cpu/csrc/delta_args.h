// The arguments of the gated delta-net's kernels, and their checks. ops.h includes this file.
#pragma once

constexpr int64_t kNoSlot = -1, kPreviousToken = -2;  // as in kernels/delta.py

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

inline const char* fault(const StateBatch& batch) {
  if (batch.tokens < 1 || batch.reads[0] == kPreviousToken)
    return "the first token must start a run";
  for (int64_t token = 0; token < batch.tokens; ++token)
    if (batch.reads[token] < kPreviousToken || batch.writes[token] < kNoSlot ||
        std::max(batch.reads[token], batch.writes[token]) >= batch.slots)
      return "a slot lies outside the recurrent cache";
  return nullptr;
}

struct InstructionSet;

inline const char* fault(const ConvArgs& args, const InstructionSet&) {
  if (args.channels < 1 || args.taps < 1) return "a convolution needs channels and taps";
  return fault(args.batch);
}

inline const char* fault(const DeltaArgs& args, const InstructionSet&) {
  if (std::min({args.heads, args.key_heads, args.key_size, args.value_size}) < 1 ||
      args.heads % args.key_heads)
    return "the value heads must be a multiple of the key heads";
  return fault(args.batch);
}

inline const char* fault(const GateArgs& args, const InstructionSet&) {
  const bool fits = args.gate_width == 1 || args.gate_width == args.width;
  return args.rows >= 0 && args.width >= 1 && fits ? nullptr : "a row needs one gate, or one each";
}
