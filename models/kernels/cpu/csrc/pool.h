// A thread pool for loops that last from microseconds to seconds.
#pragma once
#include <cstdint>

namespace foveate {

using Task = void (*)(const void* context, int64_t index);

constexpr int64_t kTasksPerThread = 4;  // enough that the threads finish at about the same time

// Runs task(context, 0) ... task(context, count - 1) on up to `threads` threads, the caller's among
// them. Throws std::bad_alloc if a task did.
void parallel_for(int threads, int64_t count, Task task, const void* context);

// This thread's work space, 64-byte aligned and valid until its next call.
float* scratch(int64_t floats);

// The same, apart from `scratch`, for a loop's caller to lend to all of its tasks.
int8_t* shared_scratch(int64_t bytes);

}  // namespace foveate
