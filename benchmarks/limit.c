// This machine's float32 FMA peak and read bandwidth. Usage: limit THREADS. Prints both, per second.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12   // enough independent sums to hide an FMA's latency
#define STEPS 40000000L
#define BYTES (1L << 30)  // far more than any cache

typedef float Vec __attribute__((vector_size(4 * LANES)));
static volatile float unknown = 1;
static Vec* memory;
static long threads;

static void* multiply(void* unused) {
  Vec sums[CHAINS], factor = (Vec){0} + unknown * 0.5f;
  for (int i = 0; i < CHAINS; ++i) sums[i] = (Vec){0} + unknown * i;
  for (long step = 0; step < STEPS; ++step)
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + factor;
  for (int i = 1; i < CHAINS; ++i) sums[0] += sums[i];
  volatile Vec kept = sums[0];
  return (void)kept, unused;
}

static void* stream(void* thread) {
  const long quarter = BYTES / sizeof(Vec) / threads / 4;
  const Vec* own = memory + (long)thread * quarter * 4;
  Vec sums[4] = {0};
  for (long i = 0; i < quarter; ++i)
    for (int part = 0; part < 4; ++part) sums[part] += own[part * quarter + i];
  volatile Vec kept = sums[0] + sums[1] + sums[2] + sums[3];
  return (void)kept, thread;
}

static double best_seconds(void* (*work)(void*)) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    pthread_t handles[threads];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < threads; ++i) pthread_create(&handles[i], NULL, work, (void*)i);
    for (long i = 0; i < threads; ++i) pthread_join(handles[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int count, char** arguments) {
  threads = count > 1 ? atol(arguments[1]) : 1;
  if (!(memory = aligned_alloc(4096, BYTES))) return 1;
  memset(memory, unknown > 0 ? 0x3c : 0, BYTES);
  printf("%g %g\n", 2.0 * LANES * CHAINS * STEPS * threads / best_seconds(multiply),
         BYTES / best_seconds(stream));
}
