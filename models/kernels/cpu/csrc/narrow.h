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

FOVEATE_INLINE Vec square_roots(Vec x) {
#if FOVEATE_LANES == 16
  return (Vec)_mm512_maskz_sqrt_ps(0xffff, (__m512)x);
#elif FOVEATE_LANES == 8
  return (Vec)_mm256_sqrt_ps((__m256)x);
#else
  return Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

constexpr int64_t kSpansAtOnce = 64;  // a multiple of every kLanes and kPanel

// Where rounded spans go: each has its bytes and its RowScale, `stride` spans after the last.
struct NarrowedSpans {
  int8_t* bytes;
  RowScale* scales;
  int64_t stride;
};

// Rounds up to kSpansAtOnce consecutive spans, and leaves the rounding errors in `x`. A span's size
// is a multiple of 16. Each step takes all the spans, since one span's steps wait for each other.
//
// With 16-bit sums and `limits`, the Euclidean norm of each half of span i is at most limits[i]
// before rounding. By the Cauchy-Schwarz inequality, a sum is at most the row's norm times the
// column's. Also, two neighbours add up to at most 128, so that the instruction's own sum of two
// products with unsigned bytes does not saturate. Products with 4-bit weights need neither.
FOVEATE_INLINE void narrow_spans(float* x, int64_t spans, int64_t size, const float* limits,
                                 int offset, NarrowedSpans to) {
  const bool is_limited = kShortSums && limits;
  alignas(kCacheLine) float scales[kSpansAtOnce], inverses[kSpansAtOnce], squared[kSpansAtOnce];
  for (int64_t span = 0; span < spans; ++span) {
    Vec peaks{}, squares{};
    for (const float *at = x + span * size, *end = at + size; at != end; at += kLanes) {
      const Vec value = load(at);
      peaks = larger(peaks, magnitude(value));
      if (is_limited) peaks = larger(peaks, magnitude(pair_sums(value)));
      squares += value * (is_limited ? value : Vec{});
    }
    const Quad sums = sum_quads(squares);
    const float first = sums[0] + sums[1], second = sums[2] + sums[3];
    scales[span] = largest_lane(peaks);
    // An infinity or a NaN makes the scale NaN, and so the row's outputs, as it would in float32.
    squared[span] = std::max(first, second) + (first + second) * 0;
  }
  for (int64_t span = 0; span < spans; span += kLanes) {
    const int64_t left = spans - span;
    Vec least = load_some(squared + span, left);
    if (is_limited) least = square_roots(least) / larger(load_some(limits + span, left), splat(1));
    const Vec by_peak =
        larger(load_some(scales + span, left) * (1 / 126.99f), splat(kSmallestScale));
    const Vec scale = larger(by_peak, least);
    store(scales + span, scale);
    store(inverses + span, 1.f / scale);
  }
  for (int64_t span = 0; span < spans; ++span, x += size) {
    const float scale = scales[span], inverse = inverses[span];
    Vec totals{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec value = load(x + i), shifted = value * inverse + kIntegerRounder;
      const Vec rounded = shifted - kIntegerRounder;
      store_low_bytes(to.bytes + span * to.stride * size + i, (Bits)shifted);
      store(x + i, value - rounded * scale);
      totals += rounded;
    }
    const Quad total = scale == scale ? sum_quads(totals) : Quad{};
    to.scales[span * to.stride] =
        RowScale::of(scale, int32_t(total[0] + total[1]), int32_t(total[2] + total[3]), offset);
  }
}
