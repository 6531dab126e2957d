// A tower's attention, with both products on 8-bit integers. Queries lie across the lanes.
//
// Keys and values lose their mean over the segment before they are rounded. The keys' mean adds the
// same to all of a query's scores, and the values' mean is added back to the output.

constexpr int64_t kKeysPerSpan = kMaxSpan;
constexpr int64_t kQueriesPerRange = 64;  // a multiple of every kPanel
// Bounds on the norms of a half, for 16-bit sums: 181 * 181 and 255 * 128 both fit.
constexpr float kScoreNorm = 181, kWeightNorm = 255, kValueNorm = 128;
constexpr int kWeightOffset = kByteOffset - 128;  // attention weights are 0 to 255

// One head of one segment, rounded.
struct NarrowedHead {
  int64_t length, size, spans;  // `size` is the head's, padded
  int8_t* keys;                 // [length, size]
  uint32_t* values;             // [spans, kKeysPerSpan / 4, size]: a word is four keys' values
  float* mean;                  // [size], of the values
  RowScale* value_scales;       // [spans, size]
  RowScale* key_scales;         // [length]

  static int64_t bytes(int64_t length, int64_t size) {
    const int64_t spans = ceil_div(length, kKeysPerSpan);
    return round_up((length + spans * kKeysPerSpan + sizeof(float)) * size +
                        (spans * size + length) * sizeof(RowScale),
                    kCacheLine);
  }

  NarrowedHead(int8_t* memory, int64_t length, int64_t size, int64_t head)
      : length(length),
        size(size),
        spans(ceil_div(length, kKeysPerSpan)),
        keys(memory + head * bytes(length, size)),
        values(reinterpret_cast<uint32_t*>(keys + length * size)),
        mean(reinterpret_cast<float*>(values + spans * kKeysPerSpan / 4 * size)),
        value_scales(reinterpret_cast<RowScale*>(mean + size)),
        key_scales(value_scales + spans * size) {}
};

struct Segment {
  int64_t first_token, length, offset;  // `offset` is in the shared memory
};

struct SegmentQueries {
  int64_t segment, head, first;
};

struct IntegerAttentionJob {
  const AttentionArgs& args;
  const Segment* segments;
  const SegmentQueries* ranges;
  int8_t* memory;

  NarrowedHead head(const Segment& segment, int64_t index) const {
    return {memory + segment.offset, segment.length, round_up(args.keys.size, 16), index};
  }
};

// A head's row, with zeros past its end.
FOVEATE_INLINE Vec load_padded(const float* row, int64_t at, int64_t size) {
  return at < size ? load_some(row + at, size - at) : Vec{};
}

// Copies the head's rows together, since they lie too far apart to stay in the cache. They are
// padded with zeros, to whole spans. Returns them less their mean, which comes after them.
float* centred_rows(const Paged& from, const Segment& segment, int64_t head,
                    const NarrowedHead& to) {
  const int64_t size = to.size, padded = to.spans * kKeysPerSpan;
  float* rows = scratch((padded + 1) * size);
  float* mean = rows + padded * size;
  std::memset(rows + to.length * size, 0, (padded + 1 - to.length) * size * sizeof(float));
  const float* first = static_cast<const float*>(from.data) + head * from.head_stride;
  for (int64_t key = 0; key < to.length; ++key) {
    const float* row = first + (segment.first_token + key) * from.token_stride;
    prefetch(row, 8 * from.token_stride, from.size);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec value = load_padded(row, i, from.size);
      store(rows + key * size + i, value);
      store(mean + i, load(mean + i) + value);
    }
  }
  for (int64_t i = 0; i < size; i += kLanes) store(mean + i, load(mean + i) / float(to.length));
  for (float* row = rows; row < rows + to.length * size; row += size)
    for (int64_t i = 0; i < size; i += kLanes) store(row + i, load(row + i) - load(mean + i));
  return rows;
}

// The size of each lane's values across a span of keys, which decides that lane's scale.
struct Extent {
  Vec halves[2] = {};

  FOVEATE_INLINE void add(int key, Vec size) {
    Vec& half = halves[key / 2];
    half = kShortSums ? half + size * size : larger(half, size);
  }
  FOVEATE_INLINE Vec scale(float norm, float largest) const {
    const Vec size = larger(halves[0], halves[1]);
    return larger(kShortSums ? square_roots(size) * (1 / before_rounding(norm, kKeysPerSpan / 2))
                             : size * (1 / largest),
                  splat(kSmallestScale));
  }
};

// Each dimension has a scale for each span of keys.
void narrow_values(const float* rows, const NarrowedHead& to) {
  const int64_t size = to.size;
  for (int64_t span = 0; span < to.spans; ++span, rows += kKeysPerSpan * size)
    for (int64_t i = 0; i < size; i += kLanes) {
      Extent extent;
      for (int64_t first = 0; first < kKeysPerSpan; first += 4) {
        FOVEATE_UNROLL
        for (int key = 0; key < 4; ++key)
          extent.add(key, magnitude(load(rows + (first + key) * size + i)));
      }
      const Vec scale = extent.scale(kValueNorm, 127), inverse = 1.f / scale;
      Ints totals{};
      for (int64_t first = 0; first < kKeysPerSpan; first += 4) {
        Bits word{};
        FOVEATE_UNROLL
        for (int key = 0; key < 4; ++key) {
          const Bits bits =
              (Bits)(load(rows + (first + key) * size + i) * inverse + kIntegerRounder);
          word |= (bits & 255) << 8 * key;
          totals += (Ints)(bits << 24) >> 24;
        }
        __builtin_memcpy(to.values + (span * kKeysPerSpan + first) / 4 * size + i, &word,
                         sizeof word);
      }
      static_assert(!kShortSums || !kWeightOffset, "the halves' totals would be needed");
      for (int lane = 0; lane < kLanes; ++lane)
        to.value_scales[span * size + i + lane] =
            RowScale::of(scale[lane], totals[lane], 0, kWeightOffset);
    }
  std::memcpy(to.mean, rows, size * sizeof(float));
}

// Queries or keys. Each is one span.
void narrow_heads(float* rows, int64_t count, int64_t size, NarrowedSpans to) {
  float limits[kSpansAtOnce];
  std::fill_n(limits, count, before_rounding(kScoreNorm, size / 2));
  narrow_spans(rows, count, size, limits, kByteOffset, to);
}

void narrow_head_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const IntegerAttentionJob*>(context);
  const Segment& segment = job.segments[index / 2 / job.args.heads];
  const int64_t head = index / 2 % job.args.heads;
  const NarrowedHead to = job.head(segment, head);
  if (index % 2) return narrow_values(centred_rows(job.args.values, segment, head, to), to);
  float* rows = centred_rows(job.args.keys, segment, head, to);
  for (int64_t key = 0; key < to.length; key += kSpansAtOnce)
    narrow_heads(rows + key * to.size, std::min(kSpansAtOnce, to.length - key), to.size,
                 {to.keys + key * to.size, to.key_scales + key, 1});
}

// 2^x within 0.2%, for x of at most 0. It stops at 2^-40, so that its square is a normal number.
FOVEATE_INLINE Vec rough_power_of_two(Vec x) {
  constexpr float kRounder = kIntegerRounder + 127;
  x = larger(splat(-40.f), x);
  const Vec shifted = x + kRounder, r = x - (shifted - kRounder);
  return ((r * 0.238429f + 0.703448f) * r + 1.000443f) * (Vec)((Bits)shifted << 23);
}

// The running softmax of kPanel queries. Scores are powers of 2, not of e.
struct RoundingSoftmax {
  alignas(kCacheLine) float peak[kPanel], total[kPanel], scales[kPanel];
  alignas(kCacheLine) uint32_t weights[kKeysPerSpan / 4 * kPanel];

  // Rounds the weights of scores[keys, kPanel], rescales sums[size, kPanel] to the new maximum, and
  // sets the scores to 0 again. `keys` is a multiple of 4.
  void update(float* scores, int64_t keys, float* sums, int64_t size) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      float *own = scores + lane, *end = own + keys * kPanel;
      const Vec before = load(peak + lane);
      Vec peaks[4] = {before, before, before, before}, added[2] = {};
      for (const float* at = own; at != end; at += 4 * kPanel) {
        FOVEATE_UNROLL
        for (int key = 0; key < 4; ++key) peaks[key] = larger(load(at + key * kPanel), peaks[key]);
      }
      const Vec now = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
      Extent extent;
      for (float* at = own; at != end; at += 4 * kPanel) {
        FOVEATE_UNROLL
        for (int key = 0; key < 4; ++key) {
          const Vec weight = rough_power_of_two(load(at + key * kPanel) - now);
          store(at + key * kPanel, weight);
          added[key % 2] += weight;
          extent.add(key, weight);
        }
      }
      const Vec scale = extent.scale(kWeightNorm, 255), inverse = 1.f / scale;
      uint32_t* to = weights + lane;
      for (float* at = own; at != end; at += 4 * kPanel, to += kPanel) {
        // Only the first of the four keeps the bits of 2^23.
        Bits word = Bits{} + (kWeightOffset ? 0xcb808080 : 0x4b000000);
        FOVEATE_UNROLL
        for (int key = 0; key < 4; ++key) {
          word ^= (Bits)(load(at + key * kPanel) * inverse + 0x1p23f) << 8 * key;
          store(at + key * kPanel, Vec{});
        }
        __builtin_memcpy(to, &word, sizeof word);
      }
      const Vec shrink = power_of_two(before - now);
      store(scales + lane, scale);
      store(peak + lane, now);
      store(total + lane, load(total + lane) * shrink + added[0] + added[1]);
      for (float* at = sums + lane; at < sums + size * kPanel; at += kPanel)
        store(at, load(at) * shrink);
    }
  }
};

// Up to kPanel queries of one head.
void attend_in_int8(const AttentionArgs& args, const NarrowedHead& head, const float* queries,
                    int64_t count, float* out) {
  const int64_t size = head.size, real_size = args.keys.size;
  float* scores = scratch((kKeysPerSpan + size + size / 2) * kPanel);
  float* sums = scores + kKeysPerSpan * kPanel;  // holds the queries until they are rounded
  auto* bytes = reinterpret_cast<int8_t*>(sums + size * kPanel);
  auto* words = reinterpret_cast<uint32_t*>(bytes + size * kPanel);
  for (int64_t lane = 0; lane < kPanel; ++lane) {
    const float* from = queries + std::min(lane, count - 1) * args.query_stride;
    prefetch(from, kPanel * args.query_stride, real_size);
    prefetch(out, lane * args.heads * real_size, real_size);
    for (int64_t i = 0; i < size; i += kLanes)
      store(sums + lane * size + i, load_padded(from, i, real_size));
  }
  RowScale query_scales[kPanel];
  narrow_heads(sums, kPanel, size, {bytes, query_scales, 1});
  std::memset(scores, 0, (kKeysPerSpan + size) * kPanel * sizeof(float));
  alignas(kCacheLine) float scales[kPanel];
  RoundingSoftmax softmax;
  for (int64_t lane = 0; lane < kPanel; ++lane) {
    scales[lane] = query_scales[lane].scale * float(args.scale * kLog2E);
    for (int64_t i = 0; i < size / 4; ++i)
      words[i * kPanel + lane] = load<uint32_t>(bytes + lane * size + 4 * i) ^ kOffsetBytes;
    softmax.peak[lane] = -1e30f;
    softmax.total[lane] = 0;
  }

  for (int64_t span = 0; span < head.spans; ++span) {
    const int64_t first = span * kKeysPerSpan, keys = std::min(kKeysPerSpan, head.length - first);
    const int64_t padded = round_up(keys, 8);
    dot_panel<false>({head.keys + first * size, size, 4, head.key_scales + first}, keys,
                     {words, size / 4, scales, nullptr}, scores);
    std::fill(scores + keys * kPanel, scores + padded * kPanel, -kInfinity);
    softmax.update(scores, padded, sums, real_size);
    const auto* values = reinterpret_cast<const int8_t*>(head.values + first / 4 * size);
    dot_panel<false>({values, 4, 4 * size, head.value_scales + span * size}, real_size,
                     {softmax.weights, padded / 4, softmax.scales, nullptr}, sums);
  }

  for (int64_t lane = 0; lane < count; ++lane, out += args.heads * real_size) {
    const float inverse = 1 / softmax.total[lane];
    for (int64_t i = 0; i < real_size; ++i)
      out[i] = sums[i * kPanel + lane] * inverse + head.mean[i];
  }
}

void integer_attention_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const IntegerAttentionJob*>(context);
  const AttentionArgs& args = job.args;
  const SegmentQueries range = job.ranges[index];
  const Segment& segment = job.segments[range.segment];
  const NarrowedHead head = job.head(segment, range.head);
  const int64_t end = std::min(range.first + kQueriesPerRange, segment.length);
  for (int64_t first = range.first; first < end; first += kPanel) {
    const int64_t token = segment.first_token + first;
    attend_in_int8(args, head,
                   args.queries + token * args.query_stride + range.head * args.keys.size,
                   std::min<int64_t>(kPanel, end - first),
                   args.out + (token * args.heads + range.head) * args.keys.size);
  }
}

inline void integer_attention(const AttentionArgs& args, int threads) {
  for (int64_t next = 0; next < args.sequences;) {
    std::vector<Segment> segments;
    std::vector<SegmentQueries> ranges;
    int64_t bytes = 0;
    for (; next < args.sequences && bytes < kNarrowedBytes; ++next) {
      const int64_t length = args.lengths[next];
      for (int64_t head = 0; head < args.heads; ++head)
        for (int64_t first = 0; first < length; first += kQueriesPerRange)
          ranges.push_back({int64_t(segments.size()), head, first});
      segments.push_back({args.query_starts[next], length, bytes});
      bytes += args.heads * NarrowedHead::bytes(length, round_up(args.keys.size, 16));
    }
    const IntegerAttentionJob job{args, segments.data(), ranges.data(), shared_scratch(bytes)};
    parallel_for(threads, 2 * segments.size() * args.heads, narrow_head_task, &job);
    parallel_for(threads, ranges.size(), integer_attention_task, &job);
  }
}
