// Attention over paged keys and values, for any head size. A tower's segment is one large page.
//
// A task serves queries that share a KV head: query q of a sequence is token q / group at head
// q % group of that KV head's group.

constexpr int64_t kQueriesPerTask = 512;  // a multiple of every kPanel
constexpr int64_t kKeysPerChunk = 43 * kTileRows;
constexpr int kDecodeHeads = 4;
constexpr int64_t kLeastKeysPerPiece = 256;
constexpr int64_t kRowsAhead = 8;  // a tower's rows are too far apart for hardware prefetch

struct QueryRange {
  int64_t sequence, kv_head, first, count;
  // With one token, the keys may be divided too. A piece writes [count, value size] outputs to
  // `partial`, and then the base-2 logarithm of each query's sum of weights.
  int64_t piece = 0, pieces = 1;
  float* partial = nullptr;
};

// One task's view of the arguments.
struct Queries {
  const AttentionArgs& args;
  QueryRange range;
  int64_t group, first_token, tokens, length;

  Queries(const AttentionArgs& args, QueryRange range)
      : args(args),
        range(range),
        group(args.heads / args.kv_heads),
        first_token(args.query_starts[range.sequence]),
        tokens(args.query_starts[range.sequence + 1] - first_token),
        length(args.lengths[range.sequence]) {}

  // Dividing 64-bit numbers is several times slower.
  int64_t token(int64_t q) const { return uint32_t(range.first + q) / uint32_t(group); }
  int64_t head(int64_t q) const { return (range.kv_head - token(q)) * group + range.first + q; }
  // The query sees the keys from `first_key` up to `key_end`. Neither falls as q grows.
  int64_t first_key(int64_t q) const {
    return args.window ? std::max<int64_t>(0, length - tokens + token(q) + 1 - args.window) : 0;
  }
  int64_t key_end(int64_t q) const {
    return args.key_ends ? args.key_ends[first_token + token(q)] : length;
  }

  const float* query(int64_t q) const {
    return args.queries + (first_token + token(q)) * args.query_stride + head(q) * args.keys.size;
  }
  float* out(int64_t q) const {
    return args.out + ((first_token + token(q)) * args.heads + head(q)) * args.values.size;
  }
  template <class Cached>
  const Cached* page(const Paged& cache, int64_t index) const {
    const Cached* head = static_cast<const Cached*>(cache.data) + range.kv_head * cache.head_stride;
    if (!args.block_tables) return head + first_token * cache.token_stride;
    return head + args.block_tables[range.sequence * args.table_width + index] * cache.block_stride;
  }

  template <class Cached>
  void gather(const Paged& cache, int64_t first, int64_t count, float* to) const {
    int64_t index = first / args.block_size, offset = first % args.block_size;
    for (int64_t key = 0; key < count; ++key, to += cache.size) {
      const Cached* from = page<Cached>(cache, index) + offset * cache.token_stride;
      prefetch(from, kRowsAhead * cache.token_stride, cache.size);
      convert(from, to, cache.size);
      if (++offset == args.block_size) ++index, offset = 0;
    }
  }
};

template <class Visit>
FOVEATE_INLINE void each_vector(float* panel, int64_t rows, Visit visit) {
  for (; rows; --rows, panel += kPanel) {
    FOVEATE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) visit(panel + v * kLanes, v);
  }
}

// The running softmax of kPanel queries, one in each lane. Scores are powers of 2, not of e.
struct Softmax {
  float peak[kPanel], total[kPanel];
  int32_t key_start[kPanel], key_end[kPanel];

  // Turns scores[keys, kPanel] into weights, and rescales sums[size, kPanel] to the new maximum.
  void update(float* scores, int64_t first_key, int64_t keys, float* sums, int64_t size) {
    if (first_key + keys > key_end[0] || first_key < key_start[kPanel - 1])
      hide_keys(scores, first_key, keys);
    Vec now[kPanelVectors], shrink[kPanelVectors], added[kPanelVectors] = {};
    std::memcpy(now, peak, sizeof now);
    each_vector(scores, keys, [&](float* at, int v) { now[v] = larger(load(at), now[v]); });
    each_vector(scores, keys, [&](float* at, int v) {
      const Vec weight = power_of_two(load(at) - now[v]);
      store(at, weight);
      added[v] += weight;
    });
    for (int v = 0; v < kPanelVectors; ++v) {
      shrink[v] = power_of_two(load(peak + v * kLanes) - now[v]);
      store(peak + v * kLanes, now[v]);
      store(total + v * kLanes, load(total + v * kLanes) * shrink[v] + added[v]);
    }
    each_vector(sums, size, [&](float* at, int v) { store(at, load(at) * shrink[v]); });
  }

  void hide_keys(float* scores, int64_t first_key, int64_t keys) const {
    for (int32_t key = first_key; key < first_key + keys; ++key)
      for (int lane = 0; lane < kPanel; lane += kLanes, scores += kLanes) {
        const Vec below_end = load<Ints>(key_end + lane) > key ? load(scores) : splat(-kInfinity);
        store(scores, load<Ints>(key_start + lane) > key ? splat(-kInfinity) : below_end);
      }
  }
};

// Many queries. They lie across the lanes, so the softmax needs no sum across lanes, and keys and
// values are used in the order that they are stored.
void attend_many(const Queries& queries) {
  const AttentionArgs& args = queries.args;
  const int64_t count = queries.range.count, panels = ceil_div(count, kPanel);
  const int64_t key_size = args.keys.size, value_size = args.values.size;
  const int64_t sizes = key_size + value_size;
  float* packed = scratch(panels * kPanel * sizes + kKeysPerChunk * (kPanel + sizes));
  float* sums = packed + panels * key_size * kPanel;
  float* scores = sums + panels * value_size * kPanel;
  float* keys = scores + kKeysPerChunk * kPanel;
  float* values = keys + kKeysPerChunk * key_size;
  Softmax softmax[kQueriesPerTask / kPanel];

  std::memset(sums, 0, panels * value_size * kPanel * sizeof(float));
  const float scale = args.scale * kLog2E;
  for (int64_t q = 0; q < panels * kPanel; ++q) {
    const int64_t real = std::min(q, count - 1), panel = q / kPanel, lane = q % kPanel;
    const float* query = queries.query(real);
    prefetch(query, kRowsAhead * args.query_stride, key_size);
    for (int64_t i = 0; i < key_size; ++i)
      packed[(panel * key_size + i) * kPanel + lane] = query[i] * scale;
    softmax[panel].peak[lane] = -1e30f;  // finite, in case a whole chunk is outside the window
    softmax[panel].total[lane] = 0;
    softmax[panel].key_start[lane] = queries.first_key(real);
    softmax[panel].key_end[lane] = queries.key_end(real);
  }

  const Lookahead cached{uintptr_t(scores), 0};  // there is nothing to prefetch
  const bool is_narrow = args.cache_type == WeightType::kBfloat16;
  const auto gather = is_narrow ? &Queries::gather<Bfloat16> : &Queries::gather<float>;
  const int64_t length = queries.key_end(count - 1);
  for (int64_t first = queries.first_key(0); first < length; first += kKeysPerChunk) {
    const int64_t chunk = std::min(kKeysPerChunk, length - first);
    (queries.*gather)(args.keys, first, chunk, keys);
    (queries.*gather)(args.values, first, chunk, values);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t seen = std::min<int64_t>(chunk, softmax[panel].key_end[kPanel - 1] - first);
      if (seen <= 0 || first + chunk <= softmax[panel].key_start[0]) continue;
      float* sum = sums + panel * value_size * kPanel;
      const float* query = packed + panel * key_size * kPanel;
      multiply_panel({keys, key_size, 1}, seen, query, key_size, scores, false, cached);
      softmax[panel].update(scores, first, seen, sum, value_size);
      multiply_panel({values, 1, value_size}, value_size, scores, seen, sum, true, cached);
    }
  }

  for (int64_t q = 0; q < count; ++q) {
    const int64_t panel = q / kPanel, lane = q % kPanel;
    const float inverse = 1.f / softmax[panel].total[lane];
    float* out = queries.out(q);
    prefetch(out, kRowsAhead * args.heads * value_size, value_size);
    for (int64_t i = 0; i < value_size; ++i)
      out[i] = sums[(panel * value_size + i) * kPanel + lane] * inverse;
  }
}
