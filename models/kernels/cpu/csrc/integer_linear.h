// Linear layers in integer arithmetic, on weights of 4 or 8 bits.
//
// Inputs are rounded span by span, each with its own scale. Where 8 bits are too few, the rounding
// error is rounded in turn, and each such part is multiplied as a row of its own. A row's result
// has the same bits whichever rows share its batch.

constexpr int64_t kBlockParts = 96;  // their sums stay in the L1 cache
constexpr int64_t kBlockBytes = kLanes << 15;  // of inputs: about half of the L2 cache
constexpr int64_t kPartsWorthUnpacking = 3 * kTileRows;

// A block's narrowed rows: bytes of [spans, parts, span], and then scales of [spans, parts].
struct NarrowedBlock {
  int64_t span, spans, parts;
  int8_t* bytes;
  RowScale* scales;

  NarrowedBlock(const NarrowedJob& job, const RowBlock& block)
      : span(job.args.narrowing.span),
        spans(ceil_div(job.args.depth, span)),
        parts(block.rows * job.args.narrowing.parts),
        bytes(job.of(block)),
        scales(reinterpret_cast<RowScale*>(bytes + spans * parts * span)) {}
};

void narrow_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const NarrowedJob*>(context);
  const LinearArgs& args = job.args;
  const auto [span, parts, norms] = args.narrowing;
  const int64_t tasks = ceil_div(args.depth, span * kSpansAtOnce);
  const int64_t row = job.blocks->first + index / tasks, first = index % tasks * kSpansAtOnce;
  const RowBlock& block = job.block_with(row);
  const NarrowedBlock to(job, block);
  const int64_t count = std::min(to.spans - first, kSpansAtOnce);
  const int64_t inputs = std::min(count * span, args.depth - first * span);
  alignas(kCacheLine) float x[kSpansAtOnce * kMaxSpan];
  std::memcpy(x, args.x + row * args.depth + first * span, inputs * sizeof(float));
  std::memset(x + inputs, 0, (count * span - inputs) * sizeof(float));
  const bool is_int4 = args.type == WeightType::kInt4Words;
  // A word's low nibbles are its even inputs, and are multiplied first.
  for (float* at = x; is_int4 && at < x + count * span; at += 8) {
    const Quad low = load<Quad>(at), high = load<Quad>(at + 4);
    const Quad sorted[] = {{low[0], low[2], high[0], high[2]}, {low[1], low[3], high[1], high[3]}};
    std::memcpy(at, sorted, sizeof sorted);
  }
  float limits[kSpansAtOnce];
  const float margin = -before_rounding(0, span / 2);
  for (int64_t i = 0; !is_int4 && i < count; ++i)
    limits[i] = kLargestShort / std::max(norms[first + i], 1.f) - margin;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t at = first * to.parts + (row - block.first) * parts + part;
    narrow_spans(x, count, span, is_int4 ? nullptr : limits, is_int4 ? kNibbleOffset : kByteOffset,
                 {to.bytes + at * span, to.scales + at, to.parts});
  }
}

// Multiplies a span of bytes in vector registers. AMX has a class like it, which lives for a task.
struct VectorProducts {
  VectorProducts(int64_t /*span*/, int64_t /*rows*/) {}
  FOVEATE_INLINE void add(const ByteRows& a, int64_t rows, const WordColumns& b, float* c) {
    dot_panel<false>(a, rows, b, c);
  }
};

FOVEATE_INLINE void unpack_nibbles(const uint32_t* from, int64_t words, uint32_t* to) {
  for (; words; --words, from += kPanel, to += 2 * kPanel)
    for (int i = 0; i < kPanel; i += kLanes) {
      const Bits both = load<Bits>(from + i), low = both & kLowNibbles;
      const Bits high = both >> 4 & kLowNibbles;
      __builtin_memcpy(to + i, &low, sizeof low);
      __builtin_memcpy(to + kPanel + i, &high, sizeof high);
    }
}

// Adds up each row's parts, in place.
FOVEATE_INLINE void join_parts(float* sums, int64_t rows, int64_t parts) {
  for (int64_t row = 0; parts > 1 && row < rows; ++row)
    for (int i = 0; i < kPanel; i += kLanes) {
      Vec sum{};
      for (int64_t part = parts; part--;) sum += load(sums + (row * parts + part) * kPanel + i);
      store(sums + row * kPanel + i, sum);
    }
}

// Prefetches the outputs and the residual of some of the block's rows.
FOVEATE_INLINE void prefetch_outputs(const LinearArgs& args, RowBlock block, int64_t panel,
                                     int64_t first, int64_t count) {
  const int64_t width = args.gated ? kPanel / 2 : kPanel;
  for (int64_t row = first; row < std::min(first + count, block.rows); ++row) {
    const int64_t at = (block.first + row) * args.columns + panel * width;
    prefetch(args.out, at, width);
    if (args.residual) prefetch(args.residual, at, width);
  }
}

template <class Products>
void integer_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const NarrowedJob*>(context);
  const LinearArgs& args = job.args;
  const GroupScales& grouped = args.grouped;
  const RowBlock block = job.blocks[index / args.panels];
  const NarrowedBlock x(job, block);
  const int64_t panel = index % args.panels, stacked = block.group * args.panels + panel;
  const bool is_int4 = args.type == WeightType::kInt4Words;
  const int64_t words = x.span / (is_int4 ? 8 : 4), rows_ahead = ceil_div(block.rows, x.spans);
  const int64_t spans_per_group = grouped.size / x.span;
  const auto* weight =
      static_cast<const uint32_t*>(args.weight) + stacked * x.spans * words * kPanel;
  alignas(kCacheLine) float sums[kBlockParts * kPanel], scales[kPanel], zeros[kPanel];
  alignas(kCacheLine) uint32_t unpacked[kMaxSpan / 4 * kPanel];
  std::memset(sums, 0, x.parts * kPanel * sizeof(float));
  Products products(x.span, x.parts);
  WordColumns columns{nullptr, 0, grouped.scales ? scales : nullptr, is_int4 ? zeros : nullptr};

  for (int64_t span = 0, group = 0; span < x.spans; ++span, weight += words * kPanel) {
    if (grouped.scales && span == group * spans_per_group) {
      widen_scales(grouped, stacked, group, scales);
      if (is_int4) {
        widen_rows(grouped.zeros + (stacked * grouped.count + group) * kPanel, 1, zeros);
        for (int i = 0; i < kPanel; i += kLanes)
          store(zeros + i, load(zeros + i) - float(kNibbleOffset));
      }
      ++group;
    }
    const ByteRows rows{x.bytes + span * x.parts * x.span, x.span, 4, x.scales + span * x.parts};
    columns.data = weight;
    columns.words = words;
    if (is_int4 && x.parts < kPartsWorthUnpacking) {
      dot_panel<true>(rows, x.parts, columns, sums);
      continue;
    }
    if (x.parts >= kTileRows) {  // smaller tiles prefetch for themselves
      prefetch(weight, 2 * words * kPanel, words * kPanel);
      prefetch_outputs(args, block, panel, span * rows_ahead, rows_ahead);
    }
    if (is_int4) {
      unpack_nibbles(weight, words, unpacked);
      columns.data = unpacked;
      columns.words = 2 * words;
    }
    products.add(rows, x.parts, columns, sums);
  }
  join_parts(sums, block.rows, args.narrowing.parts);
  finish_block(args, block, panel, sums);
}

template <class Products>
void integer_linear(const LinearArgs& args, int threads) {
  const int64_t span = args.narrowing.span, parts = args.narrowing.parts;
  const int64_t spans = ceil_div(args.depth, span);
  const int64_t row_bytes = round_up(parts * spans * (span + sizeof(RowScale)), kCacheLine);
  const int64_t half = kBlockParts / parts / 2;  // whole tiles, of 6 rows and of AMX's 16
  const int64_t rows = 2 * half * row_bytes <= kBlockBytes ? 2 * half : half;
  const int64_t tasks = ceil_div(spans, kSpansAtOnce);
  const NarrowedPlan plan{row_bytes, rows, half, tasks, narrow_task, integer_task<Products>};
  narrow_and_multiply(args, plan, threads);
}
