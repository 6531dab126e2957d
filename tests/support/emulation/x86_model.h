// Scalar models of the x86 instructions after AVX2, following the pseudocode in Intel's manual.
// The compiler includes this before each source file, so the kernels' own source runs on any AVX2
// processor. GCC splits their 512-bit vector arithmetic into narrower instructions by itself.
#pragma once
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define FOVEATE_TARGET(features)
#define FOVEATE_END_TARGET
#define FOVEATE_KEEP_IN_REGISTER(vector) (void)0

namespace model {

#define MODEL inline __attribute__((noinline))

// Where the processor would raise an exception.
MODEL void require(bool condition, const char* fault) {
  if (!condition) std::fprintf(stderr, "the processor would fault: %s\n", fault), std::abort();
}

template <class T, class Vector>
struct Lanes {
  static constexpr int kCount = sizeof(Vector) / sizeof(T);
  T at[kCount];

  explicit Lanes(const Vector& from = Vector{}) { std::memcpy(at, &from, sizeof at); }
  Vector vector() const {
    Vector whole;
    std::memcpy(&whole, at, sizeof at);
    return whole;
  }
};

template <class From, class To, class Result, class Vector>
MODEL Result convert(unsigned mask, Vector from) {
  const Lanes<From, Vector> in(from);
  Lanes<To, Result> out;
  static_assert(in.kCount == out.kCount);
  for (int i = 0; i < in.kCount; ++i) out.at[i] = mask >> i & 1 ? To(in.at[i]) : To();
  return out.vector();
}

MODEL __m512 cvtph_ps(unsigned mask, __m256i from) {
  const Lanes<uint16_t, __m256i> in(from);
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = mask >> i & 1 ? _cvtsh_ss(in.at[i]) : 0;
  return out;
}

MODEL __m512 sqrt_ps(unsigned mask, __m512 x) {
  for (int i = 0; i < 16; ++i) x[i] = mask >> i & 1 ? std::sqrt(x[i]) : 0;
  return x;
}

MODEL __m512i maddubs(__m512i first, __m512i second) {
  const Lanes<uint8_t, __m512i> a(first);
  const Lanes<int8_t, __m512i> b(second);
  Lanes<int16_t, __m512i> out;
  for (int i = 0; i < 32; ++i)
    out.at[i] =
        std::clamp(a.at[2 * i] * b.at[2 * i] + a.at[2 * i + 1] * b.at[2 * i + 1], -32768, 32767);
  return out.vector();
}

MODEL __m512i madd(__m512i first, __m512i second) {
  const Lanes<int16_t, __m512i> a(first), b(second);
  Lanes<uint32_t, __m512i> out;
  for (int i = 0; i < 32; ++i) out.at[i / 2] += a.at[i] * b.at[i];
  return out.vector();
}

template <class Vector>
MODEL Vector dpbusd(Vector sums, Vector first, Vector second) {
  const Lanes<uint8_t, Vector> a(first);
  const Lanes<int8_t, Vector> b(second);
  Lanes<uint32_t, Vector> out(sums);
  for (int i = 0; i < a.kCount; ++i) out.at[i / 4] += a.at[i] * b.at[i];
  return out.vector();
}

// The bfloat16 instructions take subnormal numbers for zero, and give none.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

inline float add_product(float sum, uint16_t a, uint16_t b) {
  const auto widen = [](uint32_t half) {
    return flushed(Lanes<float, uint32_t>(half << 16).at[0]);
  };
  return flushed(std::fma(widen(a), widen(b), flushed(sum)));
}

MODEL __m512 dpbf16(__m512 sums, __m512bh first, __m512bh second) {
  const Lanes<uint16_t, __m512bh> a(first), b(second);
  for (int i = 0; i < 16; ++i)
    for (int j : {2 * i + 1, 2 * i}) sums[i] = add_product(sums[i], a.at[j], b.at[j]);
  return sums;
}

struct Tile {
  int rows = 0, bytes = 0;
  uint8_t data[16][64] = {};

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof value, sizeof value);
    return value;
  }
};

inline std::atomic<bool> tiles_permitted{false};
inline thread_local Tile tiles[8];

inline Tile& tile(int number) {
  require(tiles_permitted, "the process has not asked Linux for the tiles");
  require(tiles[number].rows, "this thread has not configured the tile");
  return tiles[number];
}

MODEL void load_config(const void* from) {
  const auto* config = static_cast<const uint8_t*>(from);
  require(config[0] == 1 && config[1] == 0, "the palette or the start row is wrong");
  for (int at = 2; at < 64; ++at)
    require((at >= 16 && at < 32) || (at >= 48 && at < 56) || !config[at],
            "a reserved byte is set");
  for (int i = 0; i < 8; ++i) {
    Tile& own = tiles[i] = {config[48 + i], config[16 + 2 * i] | config[17 + 2 * i] << 8};
    require(own.rows <= 16 && own.bytes <= 64 && !own.rows == !own.bytes,
            "a tile's shape is wrong");
  }
}

MODEL void release() { std::fill_n(tiles, 8, Tile{}); }
MODEL void zero(int number) { std::memset(tile(number).data, 0, sizeof(Tile::data)); }

MODEL void load(int number, const void* from, long stride) {
  zero(number);
  Tile& own = tile(number);
  require(own.bytes % 4 == 0, "a row is not whole words");
  for (int row = 0; row < own.rows; ++row)
    std::memcpy(own.data[row], static_cast<const char*>(from) + row * stride, own.bytes);
}

MODEL void store(int number, void* to, long stride) {
  const Tile& own = tile(number);
  for (int row = 0; row < own.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, own.data[row], own.bytes);
}

// Calls cell(sum, a, m, b, n) for each of the result's words.
template <class Sum, class Cell>
void multiply(int result, int first, int second, Cell cell) {
  require(result != first && result != second && first != second, "the tiles are not distinct");
  Tile &c = tile(result), &a = tile(first), &b = tile(second);
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows,
          "the shapes do not match");
  for (int m = 0; m < c.rows; ++m)
    for (int n = 0; n < c.bytes / 4; ++n) {
      const Sum sum = cell(c.get<Sum>(m, n), a, m, b, n);
      std::memcpy(c.data[m] + 4 * n, &sum, 4);
    }
}

MODEL void dpbsud(int c, int a, int b) {
  multiply<uint32_t>(c, a, b, [](uint32_t sum, const Tile& a, int m, const Tile& b, int n) {
    for (int k = 0; k < a.bytes; ++k)
      sum += a.get<int8_t>(m, k) * b.get<uint8_t>(k / 4, 4 * n + k % 4);
    return sum;
  });
}

MODEL void dpbf16ps(int c, int a, int b) {
  multiply<float>(c, a, b, [](float sum, const Tile& a, int m, const Tile& b, int n) {
    float parts[2] = {};  // of the even and the odd elements
    for (int k = 0; k < a.bytes / 2; ++k)
      parts[k % 2] =
          add_product(parts[k % 2], a.get<uint16_t>(m, k), b.get<uint16_t>(k / 2, 2 * n + k % 2));
    return flushed(sum + flushed(parts[0] + parts[1]));
  });
}

// A processor with every feature. The bits come from the header of the compiler.
inline int cpuid(unsigned leaf, unsigned part, unsigned* a, unsigned* b, unsigned* c, unsigned* d) {
  *a = *b = *c = *d = 0;
  if (leaf == 7 && part == 0) *a = 1, *d = bit_AMX_TILE | bit_AMX_INT8 | bit_AMX_BF16;
  if (leaf == 7 && part == 1) *a = bit_AVXVNNI | bit_AVX512BF16;
  return 1;
}

// arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which an older Linux refuses.
inline long system_call(long number, long code, long feature) {
  const bool is_request = number == SYS_arch_prctl && code == 0x1023 && feature == 18;
  return (tiles_permitted = is_request && !std::getenv("MODEL_REFUSES_TILES")) ? 0 : -1;
}

}  // namespace model

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig model::load_config
#define _tile_release model::release
#define _tile_loadd model::load
#define _tile_stored model::store
#define _tile_zero model::zero
#define _tile_dpbsud model::dpbsud
#define _tile_dpbf16ps model::dpbf16ps
#define _mm256_dpbusd_avx_epi32 model::dpbusd<__m256i>
#define _mm512_dpbusd_epi32 model::dpbusd<__m512i>
#define _mm512_dpbf16_ps model::dpbf16
#define _mm512_maddubs_epi16 model::maddubs
#define _mm512_madd_epi16 model::madd
#define _mm512_maskz_sqrt_ps model::sqrt_ps
#define _mm512_maskz_cvtph_ps model::cvtph_ps
#define _mm512_maskz_cvtepi8_epi32 model::convert<int8_t, int32_t, __m512i>
#define _mm512_maskz_cvtepu16_epi32 model::convert<uint16_t, int32_t, __m512i>
#define _mm512_maskz_cvtepi32_epi8 model::convert<uint32_t, uint8_t, __m128i>
#define _mm512_cvtepi8_epi16(bytes) model::convert<int8_t, int16_t, __m512i>(~0u, bytes)
#define __builtin_cpu_supports(feature) true
#define __get_cpuid_count model::cpuid
#define syscall model::system_call
