// A thread pool for loops that last from microseconds to seconds.
#pragma once
#include <cstdint>

namespace foveate {

using Task = void (*)(const void* context, int64_t index);

// Runs task(context, 0) ... task(context, count - 1) on up to `threads` threads, the caller's among
// them. Throws std::bad_alloc if a task did.
void parallel_for(int threads, int64_t count, Task task, const void* context);

// This thread's work space, 64-byte aligned and valid until its next call.
float* scratch(int64_t floats);

}  // namespace foveate
