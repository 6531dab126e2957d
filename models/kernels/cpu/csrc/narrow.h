// Rounds float32 values to bytes, with a scale that leaves the sums of dot.h enough room.

constexpr float kLargestShort = 32767;
// Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
constexpr float kIntegerRounder = 12582912;
constexpr float kSmallestScale = 1e-18f;  // its square is a normal number

FOVEATE_INLINE void store_low_bytes(int8_t* to, Bits words) {
#if FOVEATE_LANES == 16
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)words);
#elif FOVEATE_LANES == 8
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(words, Bytes);
#endif
  __builtin_memcpy(to, &bytes, kLanes);
}

// Lane 2i holds the sum of lanes 2i and 2i + 1. The odd lanes are unchanged.
FOVEATE_INLINE Vec pair_sums(Vec x) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  return x + (Vec)((Pairs)x >> 32);
}

// The largest norm that `count` values may have before they are rounded, if theirs must be at most
// `bound` afterwards.
FOVEATE_INLINE float before_rounding(float bound, int64_t count) {
  return bound - 0.501f * std::sqrt(float(count));
}

// Rounds `count` values, a multiple of 16, and leaves the rounding errors in `x`.
//
// With 16-bit sums and a `limit`, each half's Euclidean norm is at most `limit` before rounding. By
// the Cauchy-Schwarz inequality, a sum is at most the row's norm times the column's. Also, two
// neighbours add up to at most 128, so that the instruction's own sum of two products with unsigned
// bytes does not saturate. Products with 4-bit weights need neither, and have a limit of 0.
FOVEATE_INLINE RowScale narrow_span(float* x, int64_t count, float limit, int offset, int8_t* to) {
  const bool is_limited = kShortSums && limit > 0;
  Vec peaks{}, squares{}, invalid{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = load(x + i);
    peaks = larger(peaks, magnitude(value));
    if (is_limited) {
      peaks = larger(peaks, magnitude(pair_sums(value)));
      squares += value * value;
    } else {
      invalid += value * 0.f;
    }
  }
  float scale = std::max(largest_lane(peaks) * (1 / 126.99f), kSmallestScale);
  const Quad sums = sum_quads(is_limited ? squares : invalid);
  const float first = sums[0] + sums[1], second = sums[2] + sums[3];
  if (is_limited) scale = std::max(scale, __builtin_sqrtf(std::max(first, second)) / limit);
  const float inverse = 1 / scale;
  Vec totals{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec shifted = load(x + i) * inverse + kIntegerRounder;
    const Vec rounded = shifted - kIntegerRounder;
    store_low_bytes(to + i, (Bits)shifted);
    store(x + i, load(x + i) - rounded * scale);
    totals += rounded;
  }
  // An infinity or a NaN makes the row's outputs NaN, as it would in float32.
  if (!(first + second < kInfinity)) return RowScale::of(kInfinity * 0, 0, 0, offset);
  const Quad total = sum_quads(totals);
  return RowScale::of(scale, int32_t(total[0] + total[1]), int32_t(total[2] + total[3]), offset);
}
