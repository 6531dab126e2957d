// The register tile that every matrix product here is made of: a few rows of A times a panel of B.
// Each sum runs along the depth in one accumulator, so a row's result has the same bits whichever
// rows share its batch.

constexpr int kPanelVectors = FOVEATE_PANEL_VECTORS;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kTileRows = 6;

enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // E4M3

// Each `widen` reads two vectors' worth of a panel's row.
FOVEATE_INLINE void widen(const float* from, Vec& first, Vec& second) {
  first = load(from);
  second = load(from + kLanes);
}

// bfloat16 is the top half of a float32. The two vectors are stored interleaved, so that a shift
// gives one and a mask the other.
FOVEATE_INLINE void widen(const Bfloat16* from, Vec& first, Vec& second) {
  Bits pairs = load<Bits>(from);
  first = (Vec)(pairs << 16);
  second = (Vec)(pairs & 0xffff0000u);
}

FOVEATE_INLINE Vec widen_halves(const Float16* from) {
#if FOVEATE_LANES == 16
  return (Vec)_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif FOVEATE_LANES == 8
  return (Vec)_mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
#else
  Bits halves = __builtin_convertvector(load<Halves>(from), Bits);
  Vec size = (Vec)((halves & 0x7fff) << 13) * 0x1p112f;  // moves the exponent's bias
  Bits not_finite = (Bits)(size >= 65536.f) & 0x7f800000;
  return (Vec)((Bits)size | not_finite | (halves & 0x8000) << 16);
#endif
}

FOVEATE_INLINE void widen(const Float16* from, Vec& first, Vec& second) {
  first = widen_halves(from);
  second = widen_halves(from + kLanes);
}

// Scales are applied to the finished sums, so a weight costs two instructions here.
FOVEATE_INLINE Vec widen_bytes(const int8_t* from) {
#if FOVEATE_LANES == 16
  const Ints wide = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif FOVEATE_LANES == 8
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(__x86_64__)
  const __m128i bytes = _mm_cvtsi32_si128(load<int32_t>(from));
  const __m128i doubled = _mm_unpacklo_epi8(bytes, bytes);
  const Ints wide = (Ints)_mm_unpacklo_epi16(doubled, doubled) >> 24;
#else
  const Ints wide = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(wide, Vec);
}

FOVEATE_INLINE void widen(const int8_t* from, Vec& first, Vec& second) {
#if defined(__aarch64__)
  const int16x8_t both = vmovl_s8(vld1_s8(from));
  first = (Vec)vcvtq_f32_s32(vmovl_s16(vget_low_s16(both)));
  second = (Vec)vcvtq_f32_s32(vmovl_high_s16(both));
#else
  first = widen_bytes(from);
  second = widen_bytes(from + kLanes);
#endif
}

// Moved to the same places in a float16, an fp8 number's fields mean 1/256 of it, subnormal or not.
constexpr float kFloat8Factor = 256;

FOVEATE_INLINE void widen(const Float8* from, Vec& first, Vec& second) {
  typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
#if FOVEATE_LANES == 16
  const Shorts extended = (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif FOVEATE_LANES == 8
  const Shorts extended = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  const Shorts extended = __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
  const Shorts halves = extended << 7 & 0xbfff;
  widen(reinterpret_cast<const Float16*>(&halves), first, second);
}

template <class Weight>
FOVEATE_INLINE void widen_rows(const Weight* weight, int64_t rows, float* wide) {
  for (int64_t i = 0; i < rows * kPanel; i += 2 * kLanes) {
    Vec first, second;
    widen(weight + i, first, second);
    store(wide + i, first);
    store(wide + i + kLanes, second);
  }
}

struct Strided {
  const float* data;
  int64_t row, step;  // strides between rows, and along the depth
};

// Prefetch distance within a panel. Decoding reads each weight once, from memory.
constexpr int kPrefetchBytes = 2048;

// Memory that is needed next. Each step of a tile prefetches a little more of it, so that the loads
// overlap with the FMAs.
struct Lookahead {
  uintptr_t at = 0;
  int64_t step = 0;
};

// c[kRows, kPanel] (+)= a[kRows, depth] b[depth, kPanel]
template <int kRows, class Weight>
void multiply_tile(Strided a, const Weight* b, int64_t depth, float* c, bool accumulate,
                   Lookahead next) {
  Vec sums[kRows][kPanelVectors];
  FOVEATE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FOVEATE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      sums[r][v] = accumulate ? load(c + r * kPanel + v * kLanes) : Vec{};
  }
  const float* column = a.data;
  _Pragma("GCC unroll 2")
  for (const Weight* end = b + depth * kPanel; b != end; b += kPanel, column += a.step) {
    if (kRows > 3) __builtin_prefetch((const void*)(next.at += next.step), 0, 2);
    Vec weights[kPanelVectors];
    FOVEATE_UNROLL
    for (int v = 0; v < kPanelVectors; v += 2) {
      if (sizeof(Weight) == 2 || (sizeof(Weight) == 1 && v == 0))
        __builtin_prefetch((const void*)(uintptr_t(b + v * kLanes) + kPrefetchBytes));
      widen(b + v * kLanes, weights[v], weights[v + 1]);
    }
    FOVEATE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float value = column[r * a.row];
      FOVEATE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += value * weights[v];
    }
  }
  FOVEATE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FOVEATE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) store(c + r * kPanel + v * kLanes, sums[r][v]);
  }
}

// The same for any number of rows.
template <class Weight, int kRows = kTileRows>
void multiply_panel(Strided a, int64_t rows, const Weight* b, int64_t depth, float* c,
                    bool accumulate, Lookahead next) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row, c += kRows * kPanel)
    multiply_tile<kRows>(a, b, depth, c, accumulate, next);
  if constexpr (kRows > 1)
    if (rows) multiply_panel<Weight, kRows - 1>(a, rows, b, depth, c, accumulate, next);
}
