// Runs the kernels in a process without Python, such as one under qemu. See __init__.py.
//
// It prints the instruction sets on one line, and then answers requests, which are 64-bit numbers:
//   instruction set, threads, blocks, fields
//   for each block of memory: its size, then its bytes
//   for each field: a block's index and an offset in it, or -1 and an integer, or -2 and a double
// The answer is a line with an error message or nothing, and then the blocks' bytes.
#include <cstdio>

#include "calls.h"

template <class T = int64_t>
T next() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

int main() {
  const std::vector<foveate::InstructionSet> sets = foveate::detect_instruction_sets();
  for (const auto& set : sets)
    std::printf("%s,%d,%d,%d,%d ", set.name, set.lanes, set.panel_width, set.has_short_sums,
                set.bfloat16_linear != nullptr);
  for (std::puts(""); !std::fflush(stdout);) {
    const int64_t set = next(), threads = next();
    std::vector<std::vector<char>> blocks(next());  // each its own allocation, for the sanitizer
    std::vector<foveate::Field> fields(next());
    for (auto& block : blocks) {
      block.resize(next());
      if (std::fread(block.data(), 1, block.size(), stdin) != block.size()) return 1;
    }
    for (auto& field : fields) {
      const int64_t block = next();
      if (block == -2) field = {0, next<double>(), true};
      else field = {next() + (block < 0 ? 0 : intptr_t(blocks[block].data())), 0, false};
    }
    foveate::Call call;
    const char* problem = foveate::prepare(fields, sets.at(set), call);
    if (!problem) call(threads);
    std::puts(problem ? problem : "");
    for (const auto& block : blocks) std::fwrite(block.data(), 1, block.size(), stdout);
  }
}
