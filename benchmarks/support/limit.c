// This machine's float32 FMA peak, read bandwidth and 8-bit integer peak, each per second.
// Usage: limit THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#if defined(__AMX_INT8__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

// The fastest instructions that add four 8-bit products to each 32-bit lane. Without dot products,
// x86 keeps two 16-bit sums in a lane, as the kernels do. That is twice the rate of 32-bit sums.
#if defined(__x86_64__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
typedef short Words __attribute__((vector_size(4 * LANES)));
#else
typedef int Words __attribute__((vector_size(4 * LANES)));
#endif
#if defined(__AVX512VNNI__)
#define ADD_PRODUCTS(sum, a, b) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#elif defined(__AVX512BW__)
#define ADD_PRODUCTS(sum, a, b) \
  (sum + (Words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b))
#elif defined(__AVXVNNI__) && LANES == 8
#define ADD_PRODUCTS(sum, a, b) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b)
#elif defined(__AVX2__) && LANES == 8
#define ADD_PRODUCTS(sum, a, b) \
  (sum + (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b))
#elif defined(__ARM_FEATURE_DOTPROD)
#define ADD_PRODUCTS(sum, a, b) vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b)
#endif
// Hides a vector's value, so that the compiler cannot reuse a product.
#if defined(__aarch64__)
#define FORGET(vector) __asm__ volatile("" : "+w"(vector))
#else
#define FORGET(vector) __asm__ volatile("" : "+v"(vector))
#endif

#if defined(ADD_PRODUCTS)
static void* multiply_bytes(void* unused) {
  Words sums[CHAINS] = {0}, a = {1}, b = {2};
  for (long step = 0; step < STEPS / 4; ++step)
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; ++i) {
      FORGET(a);
      Words sum = (Words)ADD_PRODUCTS(sums[i], a, b);
      FORGET(sum);
      sums[i] = sum;
    }
  return unused;
}
#endif

#if defined(__AMX_INT8__) && defined(__linux__)
#define TILE_STEPS (STEPS / 40)
static void* multiply_tiles(void* unused) {
  static const _Alignas(64) unsigned char config[64] = {
      1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, [48] = 16, 16, 16, 16, 16, 16};
  __asm__ volatile("ldtilecfg %0" : : "m"(config));
  _tile_loadd(4, memory, 64);
  _tile_loadd(5, memory, 64);
  for (long step = 0; step < TILE_STEPS; ++step) {
    _tile_dpbsud(0, 4, 5);
    _tile_dpbsud(1, 4, 5);
    _tile_dpbsud(2, 4, 5);
    _tile_dpbsud(3, 4, 5);
  }
  _tile_release();
  return unused;
}
#endif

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

// 0 if the processor has no instruction for it.
static double integer_peak(void) {
#if defined(__AMX_INT8__) && defined(__linux__)
  if (!syscall(SYS_arch_prctl, 0x1023L, 18L))  // the permission to use the tiles
    return 2.0 * 16 * 16 * 64 * 4 * TILE_STEPS * threads / best_seconds(multiply_tiles);
#endif
#if defined(ADD_PRODUCTS)
  return 2.0 * 4 * LANES * CHAINS * (STEPS / 4) * threads / best_seconds(multiply_bytes);
#else
  return 0;
#endif
}

int main(int count, char** arguments) {
  threads = count > 1 ? atol(arguments[1]) : 1;
  if (!(memory = aligned_alloc(4096, BYTES))) return 1;
  memset(memory, unknown > 0 ? 0x3c : 0, BYTES);
  printf("%g %g %g\n", 2.0 * LANES * CHAINS * STEPS * threads / best_seconds(multiply),
         BYTES / best_seconds(stream), integer_peak());
}
