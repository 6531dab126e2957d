// Checks a kernel's sizes and indices, and returns an error message or null. Python has checked
// that each tensor has the shape which these sizes imply.
#pragma once
#include "ops.h"

namespace foveate {

inline bool is_cache_type(WeightType type) {
  return type == WeightType::kFloat32 || type == WeightType::kBfloat16;
}

inline const char* quantization_fault(const LinearArgs& args, const InstructionSet& set) {
  const auto& [scales, zeros, size, count, scale_type] = args.grouped;
  const auto& [span, parts, norms] = args.narrowing;
  const bool is_float = args.type < WeightType::kInt8 || args.type == WeightType::kBfloat16Words;
  if (is_float == (args.scales || scales)) return "quantized weights, and no others, need scales";
  if (!scales && (args.type == WeightType::kFloat8 || args.type == WeightType::kInt4Words))
    return "fp8 and int4 weights need scales by group";
  if ((args.type == WeightType::kInt4Words) != (zeros != nullptr))
    return "int4 weights, and no others, need zero points";
  if (scales && (size < 1 || count != (args.depth + size - 1) / size ||
                 uint64_t(scale_type) > uint64_t(WeightType::kFloat16)))
    return "the groups' scales do not fit the inputs";
  if (args.type < WeightType::kInt4Words) return nullptr;
  if ((span != 16 && span != 32 && span != kMaxSpan) || (scales && size % span))
    return "a span must be 16, 32 or 64 inputs, and divide the group size";
  if (args.type == WeightType::kBfloat16Words)
    return set.bfloat16_linear && span == 32 ? nullptr : "this processor has no bfloat16 product";
  if (parts < 1 || parts > kMaxParts) return "an input has one to three parts";
  return (args.type == WeightType::kInt8Words) == (norms != nullptr)
             ? nullptr
             : "int8 words, and no others, need norms";
}

inline const char* fault(const LinearArgs& args, const InstructionSet& set) {
  if (args.rows < 0 || args.depth < 1 || args.columns < 1 || args.groups < 1)
    return "a product needs a matrix that is not empty";
  const int64_t width = args.gated ? set.panel_width / 2 : set.panel_width;
  if (args.panels != (args.columns + width - 1) / width) return "the panels do not fit the outputs";
  if (uint64_t(args.type) > uint64_t(WeightType::kBfloat16Words) ||
      uint64_t(args.activation) > uint64_t(Activation::kQuickGelu))
    return "no such weight type or activation";
  if (const char* problem = quantization_fault(args, set)) return problem;
  if (!args.group_ends) return args.groups == 1 ? nullptr : "several matrices need group ends";
  int64_t row = 0;
  for (int64_t group = 0; group < args.groups; row = args.group_ends[group++])
    if (args.group_ends[group] < row) return "group ends must not fall";
  return row == args.rows ? nullptr : "the last group must end at the last row";
}

inline const char* fault(const PackArgs& args, const InstructionSet& set) {
  if (args.matrices < 1 || args.rows < 1 || args.row_bytes < 1 || args.depth < 1)
    return "a product needs a matrix that is not empty";
  if (args.gated && args.rows % 2) return "a gated matrix needs as many gate rows as up rows";
  if (args.panels != (args.rows + set.panel_width - 1) / set.panel_width)
    return "the panels do not fit the outputs";
  if (uint64_t(args.type) > uint64_t(WeightType::kBfloat16Words)) return "no such weight type";
  if (args.norms && (args.span < 4 || args.span % 4 || args.depth * 4 % args.span))
    return "the spans do not fit the inputs";
  return nullptr;
}

inline const char* fault(const LoraArgs& args, const InstructionSet&) {
  if (args.rows < 0 || args.parts < 1 || (args.gated && args.columns % 2))
    return "LoRA needs parts, and as many gate columns as up columns";
  if (args.part_starts[0] != 0 || args.part_starts[args.parts] != args.columns ||
      !std::is_sorted(args.part_starts, args.part_starts + args.parts + 1))
    return "LoRA's parts must cover the columns in order";
  for (int64_t i = 0; i < args.slots * args.parts; ++i)
    if (args.ranks[i] < 0 || args.ranks[i] > args.max_rank) return "a LoRA rank is out of range";
  for (int64_t row = 0; row < args.rows; ++row)
    if (args.row_slots[row * args.slot_stride] >= args.slots) return "no such LoRA slot";
  return nullptr;
}

inline const char* fault(const NormArgs& args, const InstructionSet&) {
  return args.rows < 0 || args.width < 1 ? "a norm needs rows that are not empty" : nullptr;
}

inline const char* fault(const RotaryArgs& args, const InstructionSet&) {
  if (args.heads < 1 || args.kv_heads < 1 || args.head_size < 2 || args.head_size % 2)
    return "rotation needs heads of an even size";
  if (args.rotary_size < 0 || args.rotary_size > args.head_size || args.rotary_size % 2)
    return "the rotated part of a head must be even, and fit in it";
  if (!is_cache_type(args.cache_type)) return "no such type of KV cache";
  if (!args.query_norm != !args.key_norm) return "queries and keys need a norm each, or none";
  for (int64_t token = 0; token < args.tokens; ++token)
    if (args.slots[token] < 0 || args.slots[token] >= args.blocks * args.block_size)
      return "a slot lies outside the KV cache";
  return nullptr;
}

inline const char* fault(const PackedRotaryArgs& args, const InstructionSet&) {
  const bool is_even = args.head_size >= 2 && args.head_size % 2 == 0;
  return args.tokens >= 0 && args.heads >= 1 && is_even ? nullptr
                                                        : "rotation needs heads of an even size";
}

inline const char* fault(const AttentionArgs& args, const InstructionSet&) {
  if (args.kv_heads < 1 || args.heads < 1 || args.heads % args.kv_heads)
    return "the heads must be a multiple of the KV heads";
  if (!is_cache_type(args.cache_type)) return "no such type of KV cache";
  if (args.in_int8 && (args.block_tables || args.window || args.heads != args.kv_heads ||
                       args.cache_type != WeightType::kFloat32 || args.keys.size < 1 ||
                       args.keys.size != args.values.size))
    return "only a tower's attention runs in int8";
  if (args.sequences < 0 || args.query_starts[0] != 0 ||
      args.query_starts[args.sequences] != args.tokens)
    return "query starts must run from 0 to the number of tokens";
  if (args.window < 0 || !args.block_tables != !args.key_ends)
    return "paged attention needs block tables, key ends and a window of 0 or more";
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t start = args.query_starts[sequence], end = args.query_starts[sequence + 1];
    const int64_t length = args.lengths[sequence];
    if (end <= start || end > args.tokens || end - start > length)
      return "a sequence needs from one query to one a key";
    if (!args.block_tables) {
      if (length != end - start || length > args.block_size) return "a segment's length is wrong";
      continue;
    }
    int64_t seen = 0;
    for (int64_t token = start; token < end; seen = args.key_ends[token++])
      if (args.key_ends[token] < std::max(seen, length - end + token + 1) ||
          args.key_ends[token] > length)
        return "key ends must rise, and lie between a query's own key and the last";
    if (length > args.table_width * args.block_size) return "a block table is too short";
    const int64_t* table = args.block_tables + sequence * args.table_width;
    for (int64_t page = 0; page * args.block_size < length; ++page)
      if (table[page] < 0 || table[page] >= args.blocks) return "a block lies outside the KV cache";
  }
  return nullptr;
}

inline const char* fault(const ResampleArgs& args, const InstructionSet& set) {
  if (args.rows < 1 || args.columns < 1 || args.outputs < 1 || args.taps < 1)
    return "a resize needs pixels";
  if (!args.across && 3 * args.columns < 4 * set.lanes) return "the image is too narrow";
  for (int64_t i = 0; i < args.outputs; ++i)
    if (args.starts[i] < 0 || args.starts[i] + args.taps > (args.across ? args.columns : args.rows))
      return "a filter's window lies outside the image";
  return nullptr;
}

inline const char* fault(const StateBatch& batch) {
  if (batch.tokens < 1 || batch.reads[0] == kPreviousToken)
    return "the first token must start a run";
  for (int64_t token = 0; token < batch.tokens; ++token)
    if (batch.reads[token] < kPreviousToken || batch.writes[token] < kNoSlot ||
        std::max(batch.reads[token], batch.writes[token]) >= batch.slots)
      return "a slot lies outside the recurrent cache";
  return nullptr;
}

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

}  // namespace foveate
