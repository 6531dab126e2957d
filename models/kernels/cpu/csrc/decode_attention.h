// Attention for one token of a sequence, and the division of any attention into tasks.

// Replaces each score by 2^(score - maximum), and returns the sum. The row has room up
// to a whole number of vectors.
float exponentiate(float* scores, int64_t length, float& peak) {
  for (int64_t i = length; i % kLanes; ++i) scores[i] = -kInfinity;
  Vec peaks = splat(-kInfinity);
  for (int64_t i = 0; i < length; i += kLanes) peaks = larger(load(scores + i), peaks);
  peak = largest_lane(peaks);
  Vec total{};
  for (int64_t i = 0; i < length; i += kLanes) {
    const Vec weight = power_of_two(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  return sum_lanes(total);
}

// One token, whose few heads could not fill the lanes: here the head size lies across them.
template <class Cached, int kHeads = kDecodeHeads>
void attend_one(const Queries& queries) {
  if constexpr (kHeads > 1)
    if (queries.range.count < kHeads) return attend_one<Cached, kHeads - 1>(queries);
  const AttentionArgs& args = queries.args;
  const QueryRange& range = queries.range;
  const int64_t first_key = queries.first_key(0), keys = queries.length - first_key;
  const int64_t start = first_key + keys * range.piece / range.pieces;
  const int64_t length = first_key + keys * (range.piece + 1) / range.pieces;
  const int64_t room = ceil_div(length - start, kLanes) * kLanes;
  const int64_t key_size = args.keys.size, value_size = args.values.size;
  const float* query = queries.query(0);
  const float scale = args.scale * kLog2E;
  float* out = range.partial ? range.partial : queries.out(0);
  float* scores = scratch(kHeads * room);

  for (int64_t page = start / args.block_size; page * args.block_size < length; ++page) {
    const int64_t first = page * args.block_size, skipped = std::max<int64_t>(0, start - first);
    const Cached* key = queries.page<Cached>(args.keys, page) + skipped * args.keys.token_stride;
    const int64_t last = std::min(first + args.block_size, length);
    // Pages are scattered in memory, so the next keys and these values are prefetched explicitly.
    const Cached* next_keys = queries.page<Cached>(args.keys, last < length ? page + 1 : page);
    const Cached* values = queries.page<Cached>(args.values, page);
    for (int64_t at = first + skipped; at < last; ++at, key += args.keys.token_stride) {
      prefetch(next_keys, (at - first) * args.keys.token_stride, key_size);
      prefetch(values, (at - first) * args.values.token_stride, value_size);
      Vec dots[kHeads] = {};
      for (int64_t i = 0; i < key_size; i += kLanes) {
        const Vec part = load_some(key + i, key_size - i);
        FOVEATE_UNROLL
        for (int h = 0; h < kHeads; ++h)
          dots[h] += part * load_some(query + h * key_size + i, key_size - i);
      }
      FOVEATE_UNROLL
      for (int h = 0; h < kHeads; ++h) scores[h * room + at - start] = sum_lanes(dots[h]) * scale;
    }
  }

  float inverse[kHeads];
  for (int h = 0; h < kHeads; ++h) {
    float peak;
    const float total = exponentiate(scores + h * room, length - start, peak);
    inverse[h] = 1.f / total;
    if (range.partial) range.partial[kHeads * value_size + h] = peak + std::log2(total);
  }
  std::memset(out, 0, kHeads * value_size * sizeof(float));
  for (int64_t page = start / args.block_size; page * args.block_size < length; ++page) {
    const int64_t first = page * args.block_size, skipped = std::max<int64_t>(0, start - first);
    const Cached* values = queries.page<Cached>(args.values, page);
    const int64_t count = std::min(args.block_size, length - first);
    for (int64_t i = 0; i < value_size; i += kLanes) {
      const int64_t left = value_size - i;
      Vec sums[kHeads] = {};
      for (int64_t at = skipped; at < count; ++at) {
        const Vec part = load_some(values + at * args.values.token_stride + i, left);
        FOVEATE_UNROLL
        for (int h = 0; h < kHeads; ++h) sums[h] += scores[h * room + first + at - start] * part;
      }
      FOVEATE_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        float* to = out + h * value_size + i;
        store_some(to, load_some(to, left) + sums[h] * inverse[h], left);
      }
    }
  }
}

struct AttentionJob {
  const AttentionArgs& args;
  const QueryRange* ranges;
};

void attention_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const AttentionJob*>(context);
  const Queries queries(job.args, job.ranges[index]);
  if (queries.tokens > 1) attend_many(queries);
  else if (job.args.cache_type == WeightType::kBfloat16) attend_one<Bfloat16>(queries);
  else attend_one<float>(queries);
}

// Each range has 1 / `divisor` of the usual number of queries.
std::vector<QueryRange> query_ranges(const AttentionArgs& args, int64_t divisor) {
  std::vector<QueryRange> ranges;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t tokens = args.query_starts[sequence + 1] - args.query_starts[sequence];
    const int64_t count = tokens * (args.heads / args.kv_heads);
    const int64_t step = tokens == 1 ? ceil_div(kDecodeHeads, divisor) : kQueriesPerTask / divisor;
    for (int64_t kv_head = 0; kv_head < args.kv_heads; ++kv_head)
      for (int64_t first = 0; first < count; first += step)
        ranges.push_back({sequence, kv_head, first, std::min(step, count - first)});
  }
  return ranges;
}

// Divides the keys of single tokens into up to `most` pieces.
std::vector<QueryRange> in_pieces(const AttentionArgs& args, const std::vector<QueryRange>& whole,
                                  int64_t most) {
  const int64_t floats = round_up(kDecodeHeads * (args.values.size + 1), kCacheLine / 4);
  auto* partial = reinterpret_cast<float*>(shared_scratch(whole.size() * most * floats * 4));
  std::vector<QueryRange> ranges;
  for (QueryRange range : whole) {
    const Queries queries(args, range);
    const int64_t keys = queries.tokens == 1 ? queries.length - queries.first_key(0) : 0;
    range.pieces = std::clamp<int64_t>(keys / kLeastKeysPerPiece, 1, most);
    for (; range.piece < range.pieces; ++range.piece, partial += floats) {
      if (range.pieces > 1) range.partial = partial;
      ranges.push_back(range);
    }
  }
  return ranges;
}

void join_pieces(const AttentionArgs& args, const QueryRange* pieces) {
  const Queries queries(args, *pieces);
  const int64_t size = args.values.size;
  for (int64_t q = 0; q < pieces->count; ++q) {
    const int64_t mass = pieces->count * size + q;
    float peak = -kInfinity, total = 0;
    for (int64_t p = 0; p < pieces->pieces; ++p) peak = std::max(peak, pieces[p].partial[mass]);
    float* out = queries.out(q);
    std::fill_n(out, size, 0.f);
    for (int64_t p = 0; p < pieces->pieces; ++p) {
      const float weight = std::exp2(pieces[p].partial[mass] - peak);
      total += weight;
      for (int64_t i = 0; i < size; ++i) out[i] += weight * pieces[p].partial[q * size + i];
    }
    for (int64_t i = 0; i < size; ++i) out[i] /= total;
  }
}

// Larger tasks read the keys fewer times, so they shrink only until every thread has work.
void attention(const AttentionArgs& args, int threads) {
  const size_t wanted = args.tokens > args.sequences ? kTasksPerThread * (threads - 1) : threads;
  std::vector<QueryRange> ranges = query_ranges(args, 1);
  for (int64_t divisor = 2; ranges.size() < wanted && kQueriesPerTask / divisor >= kPanel;
       divisor *= 2)
    ranges = query_ranges(args, divisor);
  if (!ranges.empty() && ranges.size() < size_t(threads))
    ranges = in_pieces(args, ranges, ceil_div(2 * threads, ranges.size()));
  const AttentionJob job{args, ranges.data()};
  parallel_for(threads, ranges.size(), attention_task, &job);
  for (const QueryRange& range : ranges)
    if (range.partial && !range.piece) join_pieces(args, &range);
}
