// The register tile of 8-bit products. A lane is one column, and takes four inputs at a time.
//
// Rows are signed bytes. Columns hold their values plus an offset, since x86 multiplies unsigned by
// signed bytes, and each sum starts at minus the offset times the row's total.
//
// Without VNNI, x86 is fastest with sums of 16 bits: two in a lane, one for the first two of every
// four inputs and one for the others. These are a span's "halves". Such a sum may wrap around on
// the way, so it is right if its final value fits. `narrow_spans` makes sure of that.

#if defined(__x86_64__) && FOVEATE_LANES > 4 && !defined(FOVEATE_DOT_PRODUCTS)
#define FOVEATE_SHORT_SUMS 1
#else
#define FOVEATE_SHORT_SUMS 0
#endif
constexpr bool kShortSums = FOVEATE_SHORT_SUMS;

#if defined(__aarch64__)
constexpr int kByteOffset = 0;
#else
constexpr int kByteOffset = 128;
#endif
constexpr uint32_t kOffsetBytes = kByteOffset * 0x01010101u;  // to add with an exclusive or
constexpr int kNibbleOffset = 8;

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

// The instruction's own type. With casts around each step, GCC copies the sums between registers.
#if FOVEATE_SHORT_SUMS
typedef Shorts Sums;
#else
typedef Ints Sums;
#endif

// Adds the products of each lane's four bytes.
FOVEATE_INLINE Sums add_products(Sums sums, Bits columns, Bits row) {
#if FOVEATE_SHORT_SUMS && FOVEATE_LANES == 16
  return sums + (Sums)_mm512_maddubs_epi16((__m512i)columns, (__m512i)row);
#elif FOVEATE_SHORT_SUMS
  // A tile needs all 16 registers, and with intrinsics GCC runs out of them.
  Sums pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(columns), "x"(row));
  return sums;
#elif FOVEATE_LANES == 16
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)columns, (__m512i)row);
#elif FOVEATE_LANES == 8
  return (Sums)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)columns, (__m256i)row);
#elif defined(FOVEATE_DOT_PRODUCTS)
  return (Sums)vdotq_s32((int32x4_t)sums, (int8x16_t)columns, (int8x16_t)row);
#elif defined(__aarch64__)
  const int8x16_t a = (int8x16_t)columns, b = (int8x16_t)row;  // two products fit in 16 bits
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (Sums)vpadalq_s16((int32x4_t)sums, pairs);
#else
  typedef int16_t Signed __attribute__((vector_size(4 * kLanes)));
  const Shorts a = (Shorts)columns, b = (Shorts)row;
  const Bits even = (Bits)((a & 255) * (Shorts)((Signed)(b << 8) >> 8));
  const Bits odd = (Bits)((a >> 8) * (Shorts)((Signed)b >> 8));
  const Ints low = ((Ints)(even << 16) >> 16) + ((Ints)(odd << 16) >> 16);
  return sums + low + ((Ints)even >> 16) + ((Ints)odd >> 16);
#endif
}

FOVEATE_INLINE Vec sums_as_floats(Sums sums) {
#if FOVEATE_SHORT_SUMS && FOVEATE_LANES == 16
  const Ints whole = (Ints)_mm512_madd_epi16((__m512i)sums, (__m512i)(Shorts{} + 1));
#elif FOVEATE_SHORT_SUMS
  const Ints whole = (Ints)_mm256_madd_epi16((__m256i)sums, (__m256i)(Shorts{} + 1));
#else
  const Ints whole = sums;
#endif
  return __builtin_convertvector(whole, Vec);
}

// What goes with a row's bytes in one span.
struct RowScale {
  float scale;
  uint32_t start;  // of each sum
  float total;     // of the bytes

  // `first` and `second` are the totals of the halves.
  static FOVEATE_INLINE RowScale of(float scale, int32_t first, int32_t second, int32_t offset) {
    const uint32_t low = -offset * first, high = -offset * second;
    return {scale, kShortSums ? (low & 0xffff) | high << 16 : low + high, float(first + second)};
  }
};

struct ByteRows {
  const int8_t* data;
  int64_t row, step;  // bytes between rows, and between a row's words
  const RowScale* scales;

  FOVEATE_INLINE ByteRows after(int64_t rows) const {
    return {data + rows * row, row, step, scales + rows};
  }
};

struct WordColumns {
  const uint32_t* data;  // [words, kPanel]
  int64_t words;
  const float* scales;  // [kPanel] or null
  const float* zeros;   // [kPanel] or null: the zero points, less kNibbleOffset
};

constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// c[kRows, kPanel] += a b, over one span. With kNibbles, a word of b holds the low four bits of one
// step, and the high four bits of the next.
template <int kRows, bool kNibbles>
FOVEATE_INLINE void dot_tile(ByteRows a, WordColumns b, float* c) {
  Sums sums[kRows][kPanelVectors];
  FOVEATE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FOVEATE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = (Sums)(Bits{} + a.scales[r].start);
  }
  const int8_t* inputs = a.data;
  const uint32_t* words = b.data;
  // Every caller has an even number of words.
  for (const uint32_t* end = words + b.words * kPanel; words != end; words += 2 * kPanel) {
    FOVEATE_UNROLL
    for (int step = 0; step < (kNibbles ? 4 : 2); ++step, inputs += a.step) {
      const uint32_t* own = words + (kNibbles ? step / 2 : step) * kPanel;
      Bits columns[kPanelVectors];
      FOVEATE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        columns[v] = load<Bits>(own + v * kLanes);
        if (kNibbles) columns[v] = columns[v] >> step % 2 * 4 & kLowNibbles;
        if (v * sizeof(Bits) % kCacheLine == 0 && (kNibbles ? step % 2 == 0 : kRows < kTileRows))
          __builtin_prefetch((const void*)(uintptr_t(own + v * kLanes) + kPrefetchBytes));
      }
      FOVEATE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Bits row = Bits{} + load<uint32_t>(inputs + r * a.row);
        FOVEATE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Sums sum = add_products(sums[r][v], columns[v], row);
          FOVEATE_KEEP_IN_REGISTER(sum);
          sums[r][v] = sum;
        }
      }
    }
  }
#define FOVEATE_ADD_SUMS(expression)                         \
  FOVEATE_UNROLL for (int r = 0; r < kRows; ++r) {           \
    const RowScale row = a.scales[r];                        \
    FOVEATE_UNROLL for (int v = 0; v < kPanelVectors; ++v) { \
      Sums whole = sums[r][v];                               \
      FOVEATE_KEEP_IN_REGISTER(whole);                       \
      const Vec sum = sums_as_floats(whole);                 \
      float* to = c + r * kPanel + v * kLanes;               \
      store(to, load(to) + (expression)*row.scale);          \
    }                                                        \
  }
  if (kNibbles || b.zeros) {
    FOVEATE_ADD_SUMS((sum - load(b.zeros + v * kLanes) * row.total) * load(b.scales + v * kLanes))
  } else if (b.scales) {
    FOVEATE_ADD_SUMS(sum * load(b.scales + v * kLanes))
  } else {
    FOVEATE_ADD_SUMS(sum)
  }
#undef FOVEATE_ADD_SUMS
}

// Whole tiles. Each size is a function of its own, so that it has all the registers.
template <int kRows, bool kNibbles>
__attribute__((noinline)) void dot_tiles(const ByteRows& a, int64_t first, int64_t end,
                                         const WordColumns& b, float* c) {
  ByteRows rows = a.after(first);
  const WordColumns columns{b.data, b.words, b.scales, b.zeros};
  do {
    dot_tile<kRows, kNibbles>(rows, columns, c + first * kPanel);
    rows = rows.after(kRows);
  } while (kRows == kTileRows && (first += kRows) < end);
}

// The same for any number of rows.
template <bool kNibbles>
FOVEATE_INLINE void dot_panel(const ByteRows& a, int64_t rows, const WordColumns& b, float* c) {
  static constexpr decltype(&dot_tiles<1, kNibbles>) kSmaller[kTileRows - 1] = {
      dot_tiles<1, kNibbles>, dot_tiles<2, kNibbles>, dot_tiles<3, kNibbles>,
      dot_tiles<4, kNibbles>, dot_tiles<5, kNibbles>};
  const int64_t whole = rows / kTileRows * kTileRows;
  if (whole) dot_tiles<kTileRows, kNibbles>(a, 0, whole, b, c);
  if (rows > whole) kSmaller[rows - whole - 1](a, whole, rows, b, c);
}
