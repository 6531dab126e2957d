// Linear layers in float32 arithmetic, on packed weights of 8, 16 or 32 bits.

// A chunk of one panel stays in the L2 cache while a block of rows is multiplied by it.
constexpr int64_t kBlockRows = 43 * kTileRows;
constexpr int64_t kBlockDepth = 1024;
// Converting weights to float32 competes with the FMAs, so for many rows it is done once, first.
constexpr int64_t kRowsWorthWidening = 8 * kTileRows;

struct LinearJob {
  const LinearArgs& args;
  const RowBlock* blocks;
};

// A block's rows times `depth` rows of one panel, from row `first` on.
struct Stretch {
  RowBlock block;
  int64_t panel, first, depth;
};

// For up to a tile's rows. Each group of inputs is summed alone, and then scaled.
template <class Weight>
void multiply_groups(const LinearArgs& args, Stretch stretch, Strided x, int64_t rows,
                     const Weight* weight, float* sums, Lookahead next) {
  const float factor = args.type == WeightType::kFloat8 ? kFloat8Factor : 1;
  const int64_t size = args.grouped.size, end = stretch.first + stretch.depth;
  const int64_t panel = stretch.block.group * args.panels + stretch.panel;
  alignas(kCacheLine) float scales[kPanel], part[kTileRows * kPanel];
  if (!stretch.first) std::memset(sums, 0, rows * kPanel * sizeof(float));
  for (int64_t k = stretch.first, index = k / size, depth; k < end; k += depth, ++index) {
    depth = std::min((index + 1) * size, end) - k;
    multiply_panel(x, rows, weight, depth, part, false, next);
    widen_scales(args.grouped, panel, index, scales);
    for (int64_t i = 0; i < rows * kPanel; i += kLanes)
      store(sums + i, load(sums + i) + load(part + i) * (load(scales + i % kPanel) * factor));
    x.data += depth;
    weight += depth * kPanel;
    next.at += next.step * depth;
  }
}

template <class Weight>
void multiply_stretch(const LinearArgs& args, Stretch stretch, const Weight* weight, float* sums,
                      Lookahead next) {
  const auto [block, panel, first, depth] = stretch;
  const bool is_last = first + depth == args.depth, is_only = is_last && !first;
  for (int64_t row = 0; row < block.rows; row += kTileRows, next.at += next.step * depth) {
    const RowBlock tile{block.group, block.first + row,
                        std::min<int64_t>(kTileRows, block.rows - row)};
    float* own = is_only ? sums : sums + row * kPanel;
    if (is_last && args.residual && !args.gated)
      for (int64_t at = tile.first; at < tile.first + tile.rows; ++at)
        prefetch(args.residual, at * args.columns + panel * kPanel, kPanel);
    const Strided x{args.x + tile.first * args.depth + first, args.depth, 1};
    if (args.grouped.scales) multiply_groups(args, stretch, x, tile.rows, weight, own, next);
    else multiply_panel(x, tile.rows, weight, depth, own, first > 0, next);
    if (is_last) kFinishers[int(args.activation)](args, tile, panel, own);
  }
}

template <class Weight>
void linear_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const LinearJob*>(context);
  const LinearArgs& args = job.args;
  const RowBlock block = job.blocks[index / args.panels];
  const int64_t panel = index % args.panels;
  const Weight* weight = static_cast<const Weight*>(args.weight) +
                         (block.group * args.panels + panel) * args.depth * kPanel;
  float* sums = scratch((kBlockRows + kBlockDepth) * kPanel);
  float* wide = sums + kBlockRows * kPanel;
  // This thread's next chunk follows in memory, and is prefetched during this one.
  const int64_t step = ceil_div(kPanel * sizeof(Weight), ceil_div(block.rows, kTileRows));
  for (int64_t k = 0; k < args.depth; k += kBlockDepth) {
    const Stretch stretch{block, panel, k, std::min(kBlockDepth, args.depth - k)};
    const Weight* following = weight + stretch.depth * kPanel;
    const Lookahead next{uintptr_t(following), step};
    if (sizeof(Weight) < sizeof(float) && block.rows >= kRowsWorthWidening) {
      widen_rows(weight, stretch.depth, wide);
      multiply_stretch(args, stretch, wide, sums, next);
    } else {
      multiply_stretch(args, stretch, weight, sums, next);
    }
    weight = following;
  }
}

// Indexed by WeightType.
constexpr Task kLinearTasks[] = {linear_task<float>, linear_task<Bfloat16>, linear_task<Float16>,
                                 linear_task<int8_t>, linear_task<Float8>};

void linear(const LinearArgs& args, int threads) {
  const std::vector<RowBlock> blocks = row_blocks(args, kBlockRows, kTileRows, threads);
  const LinearJob job{args, blocks.data()};
  parallel_for(threads, blocks.size() * args.panels, kLinearTasks[int(args.type)], &job);
}
