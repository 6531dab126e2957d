// Not OpenMP, for two reasons. Its barrier waits for every thread, so one that lost its core to
// image decoding stalls each of a step's hundreds of loops; here the caller waits only for tasks
// that were taken. And Apple's compiler has none.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

namespace foveate {
namespace {

// Longer than the Python between two kernels or two steps, so that workers sleep only when idle.
constexpr auto kSpinTime = std::chrono::milliseconds(3);

template <class Ready>
bool spin_briefly(Ready ready) {
  for (int i = 0; i < 64; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Each thread starts on one slice of the tasks, since neighbouring tasks use the same or adjacent
// memory. Then it steals tasks from the other slices.
struct alignas(64) Slice {
  std::atomic<int64_t> untaken{0};
  int64_t end = 0;
};

class Pool {
 public:
  ~Pool() { resize(0); }

  void run(int threads, int64_t count, Task task, const void* context) {
    if (slices_.size() != size_t(threads)) resize(threads);
    task_ = task;
    context_ = context;
    const int64_t used = std::min<int64_t>(threads, count);
    unfinished_.store(count, std::memory_order_relaxed);
    open_slices_.store(used, std::memory_order_relaxed);
    used_slices_.store(used, std::memory_order_relaxed);
    for (int64_t i = 0; i < used; ++i) {
      slices_[i].end = count * (i + 1) / used;
      // Publishes the fields above. A stronger order would wait for each cache line in turn.
      slices_[i].untaken.store(slices_[i].end - count * i / used, std::memory_order_release);
    }
    ++loops_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    take_tasks(0);
    while (!spin_briefly([this] { return unfinished_ == 0; })) {
    }
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  void take_tasks(size_t own) {
    int64_t done = 0;
    // The caller's is slice 0, and it looks at every slice that is open. So no task is left even if
    // a helper reads these counts from an earlier loop.
    const size_t used = used_slices_.load(std::memory_order_relaxed);
    for (size_t i = 0; own < used && i < used && (!i || open_slices_ > 0); ++i) {
      Slice& slice = slices_[(own + i) % used];
      for (int64_t left = slice.untaken; left > 0; left = slice.untaken) {
        // Holding a task keeps its loop open, so the fields read below are that loop's.
        if (!slice.untaken.compare_exchange_weak(left, left - 1)) continue;
        if (left == 1) --open_slices_;
        try {
          task_(context_, slice.end - left);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
        ++done;
      }
    }
    if (done) unfinished_ -= done;
  }

  void help(size_t own) {
    uint64_t seen;
    auto called = [&] { return loops_ != seen || stopping_; };
    while (!stopping_) {
      seen = loops_;
      take_tasks(own);
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly(called)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, called);
        --sleepers_;
        break;
      }
    }
  }

  void resize(int threads) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      stopping_ = true;
      wake_.notify_all();
    }
    for (auto& helper : helpers_) helper.join();
    helpers_.clear();
    stopping_ = false;
    used_slices_ = 0;
    slices_ = std::vector<Slice>(threads);
    try {
      for (int i = 1; i < threads; ++i) helpers_.emplace_back([this, i] { help(i); });
    } catch (const std::system_error&) {
      // At a container's thread limit, the threads that did start share the work.
    }
  }

  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::vector<Slice> slices_;
  std::atomic<size_t> used_slices_{0};
  // Idle helpers keep reading this cache line, so counters that tasks change have their own.
  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int64_t> open_slices_{0};  // with untaken tasks: at 0, stealing stops
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
};

struct alignas(64) CacheLine {
  float values[16];
};

}  // namespace

void parallel_for(int threads, int64_t count, Task task, const void* context) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index);
    return;
  }
  thread_local Pool pool;  // one for each engine's thread, freed when that thread ends
  pool.run(threads, count, task, context);
}

float* scratch(int64_t floats) {
  thread_local std::vector<CacheLine> lines;
  lines.resize(std::max<size_t>(lines.size(), floats / 16 + 1));
  return reinterpret_cast<float*>(lines.data());
}

int8_t* shared_scratch(int64_t bytes) {
  thread_local std::vector<CacheLine> lines;
  const size_t count = bytes / sizeof(CacheLine) + 1;
  if (count > lines.size()) lines = std::vector<CacheLine>(count);
  return reinterpret_cast<int8_t*>(lines.data());
}

}  // namespace foveate
