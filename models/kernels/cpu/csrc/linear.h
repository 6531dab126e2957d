// Linear layers on packed weights of 8, 16 or 32 bits, with bias, activation, gate and residual
// applied while the sums are still in the cache.

// A chunk of one panel stays in the L2 cache while a block of rows is multiplied by it.
constexpr int64_t kBlockRows = 43 * kTileRows;
constexpr int64_t kBlockDepth = 1024;
// Converting weights to float32 competes with the FMAs, so for many rows it is done once, first.
constexpr int64_t kRowsWorthWidening = 8 * kTileRows;

struct RowBlock {
  int64_t group, first, rows;
};

struct LinearJob {
  const LinearArgs& args;
  const RowBlock* blocks;
};

template <Activation kActivation>
void finish_as(const LinearArgs& args, RowBlock tile, int64_t panel, const float* sums) {
  const int64_t width = args.gated ? kPanel / 2 : kPanel, stride = args.columns;
  const int64_t columns = std::min(width, stride - panel * width);
  const int64_t first = tile.first * stride + panel * width;
  const float* residual = args.residual;
  float* out = args.out;
  const bool gated = args.gated;
  const auto scale_at = [&](int64_t i) {
    return args.scales ? load(args.scales + (tile.group * args.panels + panel) * kPanel + i)
                       : splat(1);
  };
  const auto bias_at = [&](int64_t i) {
    return args.bias ? load(args.bias + panel * kPanel + i) : Vec{};
  };
  for (int64_t i = 0; i < columns; i += kLanes) {
    const int64_t up = gated ? width + i : i, left = columns - i;
    const Vec scale = scale_at(i), bias = bias_at(i);
    const Vec up_scale = scale_at(up), up_bias = bias_at(up);
    for (int64_t row = 0, at = first + i; row < tile.rows; ++row, at += stride) {
      Vec value = activate(load(sums + row * kPanel + i) * scale + bias, kActivation);
      if (gated) value *= load(sums + row * kPanel + up) * up_scale + up_bias;
      if (residual) value += load_some(residual + at, left);
      store_some(out + at, value, left);
    }
  }
}

// Indexed by Activation.
constexpr decltype(&finish_as<Activation::kNone>) kFinishers[] = {
    finish_as<Activation::kNone>,      finish_as<Activation::kSilu>,
    finish_as<Activation::kGelu>,      finish_as<Activation::kGeluTanh>,
    finish_as<Activation::kQuickGelu>,
};

// A block's rows times `depth` rows of one panel, from row `first` on.
struct Stretch {
  RowBlock block;
  int64_t panel, first, depth;
};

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
    multiply_panel(x, tile.rows, weight, depth, own, first > 0, next);
    if (is_last) kFinishers[int(args.activation)](args, tile, panel, own);
  }
}

template <class Weight>
void widen_stretch(const Weight* weight, int64_t depth, float* wide) {
  for (int64_t i = 0; i < depth * kPanel; i += 2 * kLanes) {
    Vec first, second;
    widen(weight + i, first, second);
    store(wide + i, first);
    store(wide + i + kLanes, second);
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
      widen_stretch(weight, stretch.depth, wide);
      multiply_stretch(args, stretch, wide, sums, next);
    } else {
      multiply_stretch(args, stretch, weight, sums, next);
    }
    weight = following;
  }
}

void linear(const LinearArgs& args, int threads) {
  std::vector<RowBlock> blocks;
  for (int64_t group = 0, row = 0; group < args.groups; ++group) {
    const int64_t end = args.group_ends ? args.group_ends[group] : args.rows;
    for (; row < end; row += blocks.back().rows) {
      const int64_t even = ceil_div(end - row, ceil_div(end - row, kBlockRows));
      blocks.push_back({group, row, std::min(ceil_div(even, kTileRows) * kTileRows, end - row)});
    }
  }
  const LinearJob job{args, blocks.data()};
  const Task task = args.type == WeightType::kBfloat16  ? linear_task<Bfloat16>
                    : args.type == WeightType::kFloat16 ? linear_task<Float16>
                    : args.type == WeightType::kInt8    ? linear_task<int8_t>
                                                        : linear_task<float>;
  parallel_for(threads, blocks.size() * args.panels, task, &job);
}
