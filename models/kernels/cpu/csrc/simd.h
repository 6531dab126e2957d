// Vectors and the elementary functions on them, in the vector extension that GCC and Clang share.
#define FOVEATE_INLINE inline __attribute__((always_inline))
#define FOVEATE_UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = FOVEATE_LANES;
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T = Vec>
FOVEATE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

FOVEATE_INLINE void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

// The first `count` lanes alone, for the end of a row. The others read as zero.
FOVEATE_INLINE Vec load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

FOVEATE_INLINE void store_some(float* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

// Prefetches memory. The address need not be valid.
template <class T>
FOVEATE_INLINE void prefetch(const T* from, int64_t offset, int64_t count) {
  const uintptr_t first = uintptr_t(from) + offset * sizeof(T);
  for (uintptr_t at = first; at < first + count * sizeof(T); at += kCacheLine)
    __builtin_prefetch((const void*)at, 0, 2);
}

FOVEATE_INLINE Vec splat(float value) { return value - Vec{}; }
FOVEATE_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

FOVEATE_INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffffu); }

typedef float Quad __attribute__((vector_size(16)));

// Lane i of the result is the sum of lanes i, i + 4, i + 8...
FOVEATE_INLINE Quad sum_quads(Vec v) {
  Quad sum = {v[0], v[1], v[2], v[3]};
  FOVEATE_UNROLL
  for (int i = 4; i < kLanes; i += 4) sum += Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
  return sum;
}

FOVEATE_INLINE float sum_lanes(Vec v) {
  const Quad sum = sum_quads(v);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

FOVEATE_INLINE float largest_lane(Vec v) {
  Quad best = {v[0], v[1], v[2], v[3]};
  FOVEATE_UNROLL
  for (int i = 4; i < kLanes; i += 4) {
    const Quad next = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    best = best > next ? best : next;
  }
  return std::max(std::max(best[0], best[1]), std::max(best[2], best[3]));
}

enum class Bfloat16 : uint16_t {};
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

FOVEATE_INLINE Vec load_some(const Bfloat16* from, int64_t count) {
  Halves halves{};
  if (count >= kLanes) halves = load<Halves>(from);
  else std::memcpy(&halves, from, count * sizeof(Bfloat16));
#if FOVEATE_LANES == 16
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif FOVEATE_LANES == 8
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// Rounds to the nearest, and ties to even.
FOVEATE_INLINE void store_some(Bfloat16* to, Vec value, int64_t count) {
  const Bits bits = (Bits)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves);
  if (count >= kLanes) __builtin_memcpy(to, &halves, sizeof halves);
  else std::memcpy(to, &halves, count * sizeof(Bfloat16));
}

template <class From, class To>
FOVEATE_INLINE void convert(const From* from, To* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store_some(to + i, load_some(from + i, count - i), count - i);
}

constexpr float kLog2E = 1.44269504f;

// 2^x = 2^n 2^r with |r| <= 1/2, within 2 ulp, for x up to 127. Below 2^-86 it gives zero, which
// keeps slow subnormal numbers out of the products that follow. NaN stays NaN.
FOVEATE_INLINE Vec power_of_two(Vec x) {
  // 1.5 * 2^23 and the exponent's bias: the sum's low bits are those of the exponent of 2^n.
  constexpr float kRounder = 12582912.f + 127;
  const Vec shifted = x + kRounder, r = x - (shifted - kRounder);
  Vec fit = r * 0.00132647272f + 0.00967151281f;  // minimax fit of the relative error
  fit = fit * r + 0.0555073374f;
  fit = fit * r + 0.240222421f;
  fit = fit * r + 0.693146978f;
  fit = fit * r + 1.f;
  return x < -86.f ? Vec{} : fit * (Vec)((Bits)shifted << 23);
}

// x * sigmoid(gate). The cap keeps the quotient a normal number.
FOVEATE_INLINE Vec times_sigmoid(Vec x, Vec gate) {
  return x / (1.f + power_of_two(larger(gate, splat(-50.f)) * -kLog2E));
}

// Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
FOVEATE_INLINE Vec gelu(Vec x) {
  Vec z = larger(x, -x) * 0.70710678f;
  Vec t = 1.f / (1.f + z * 0.3275911f);
  Vec series = t * 1.061405429f - 1.453152027f;
  series = series * t + 1.421413741f;
  series = series * t - 0.284496736f;
  series = series * t + 0.254829592f;
  Vec tail = 0.5f * series * t * power_of_two(z * z * -kLog2E);
  return x * (x < 0.f ? tail : 1.f - tail);
}

FOVEATE_INLINE Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 = sigmoid(2u)
      return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    case Activation::kQuickGelu:
      return times_sigmoid(x, x * 1.702f);
    default:
      return x;
  }
}
