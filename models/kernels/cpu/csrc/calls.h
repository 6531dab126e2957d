// Turns a list of numbers into a checked call of a kernel.
#pragma once
#include <functional>
#include <type_traits>

#include "checks.h"

namespace foveate {

struct Field {
  int64_t integer;
  double real;
  bool is_real;
};

// Converts the next field to whichever member it initialises.
struct Reader {
  const std::vector<Field>& fields;
  size_t next = 0;
  const char* problem = nullptr;

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next >= fields.size()) return problem = "too few arguments for this kernel", T{};
    const Field& field = fields[next++];
    if constexpr (std::is_floating_point_v<T>) return field.is_real ? field.real : field.integer;
    else if (field.is_real) return problem = "a size or an address is not an integer", T{};
    else if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(field.integer);
    else return static_cast<T>(field.integer);
  }
};

inline void read(Reader& r, LinearArgs& args) {
  args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, {r, r, r, r, r}, {r, r, r}};
}
inline void read(Reader& r, PackArgs& args) { args = {r, r, r, r, r, r, r, r, r, r, r, r}; }
inline void read(Reader& r, LoraArgs& args) {
  args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r};
}
inline void read(Reader& r, NormArgs& args) { args = {r, r, r, r, r, r, r}; }
inline void read(Reader& r, RotaryArgs& args) {
  args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r};
}
inline void read(Reader& r, PackedRotaryArgs& args) { args = {r, r, r, r, r, r}; }
inline void read(Reader& r, AttentionArgs& args) {
  args = {r, r, {r, r, r, r, r}, {r, r, r, r, r}, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r};
}
inline void read(Reader& r, ResampleArgs& args) { args = {r, r, r, r, r, r, r, r, r}; }
inline void read(Reader& r, ConvArgs& args) { args = {r, r, r, r, {r, r, r, r}, r, r, r}; }
inline void read(Reader& r, DeltaArgs& args) { args = {r, r, r, r, r, r, {r, r, r, r}, r, r, r, r}; }
inline void read(Reader& r, GateArgs& args) { args = {r, r, r, r, r, r, r, r}; }

template <class Args>
using Kernel = void (*)(const Args&, int threads);

// Some kernels have a version for each arithmetic.
template <class Args>
Kernel<Args> version_for(const Args&, const InstructionSet&, Kernel<Args> in_float32) {
  return in_float32;
}

inline Kernel<LinearArgs> version_for(const LinearArgs& args, const InstructionSet& set,
                                      Kernel<LinearArgs> in_float32) {
  if (args.type == WeightType::kBfloat16Words) return set.bfloat16_linear;
  return args.type >= WeightType::kInt4Words ? set.integer_linear : in_float32;
}

inline Kernel<AttentionArgs> version_for(const AttentionArgs& args, const InstructionSet& set,
                                         Kernel<AttentionArgs> in_float32) {
  return args.in_int8 ? set.integer_attention : in_float32;
}

using Call = std::function<void(int threads)>;

template <class Args, Kernel<Args> InstructionSet::*kKernel>
const char* prepare(Reader& reader, const InstructionSet& set, Call& call) {
  Args args;
  read(reader, args);
  if (reader.problem) return reader.problem;
  if (reader.next < reader.fields.size()) return "too many arguments for this kernel";
  const Kernel<Args> kernel = version_for(args, set, set.*kKernel);
  call = [args, kernel](int threads) { kernel(args, threads); };
  return fault(args, set);
}

// The numbering is shared with the Python bindings.
constexpr const char* (*kKernels[])(Reader&, const InstructionSet&, Call&) = {
    prepare<LinearArgs, &InstructionSet::linear>,
    prepare<NormArgs, &InstructionSet::norm>,
    prepare<RotaryArgs, &InstructionSet::rotate_and_cache>,
    prepare<AttentionArgs, &InstructionSet::attention>,
    prepare<ResampleArgs, &InstructionSet::resample>,
    prepare<PackedRotaryArgs, &InstructionSet::rotate_packed>,
    prepare<PackArgs, &InstructionSet::pack>,
    prepare<ConvArgs, &InstructionSet::causal_conv>,
    prepare<DeltaArgs, &InstructionSet::delta_rule>,
    prepare<GateArgs, &InstructionSet::gate>,
    prepare<LoraArgs, &InstructionSet::add_lora>,
};

// `fields` are a kernel's number, and then its arguments. Returns an error message or null.
inline const char* prepare(const std::vector<Field>& fields, const InstructionSet& set,
                           Call& call) {
  Reader reader{fields};
  const size_t kernel = reader;
  if (reader.problem) return reader.problem;
  return kernel < std::size(kKernels) ? kKernels[kernel](reader, set, call) : "no such kernel";
}

}  // namespace foveate
