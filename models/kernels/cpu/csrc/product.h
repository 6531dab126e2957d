// What linear layers share, whatever their arithmetic: the division into tasks, and the bias,
// activation, gate and residual, which are applied while the sums are still in the cache.

// A task is a block of rows times one panel.
struct RowBlock {
  int64_t group, first, rows;
};

// Blocks of about equal size: at most `most` rows, or fewer if some threads would have no task.
inline std::vector<RowBlock> row_blocks(const LinearArgs& args, int64_t most, int64_t multiple,
                                        int threads) {
  const int64_t wanted = threads > 1 ? ceil_div(kTasksPerThread * threads, args.panels) : 1;
  most = std::clamp(round_up(args.rows / wanted, multiple), multiple, most);
  std::vector<RowBlock> blocks;
  for (int64_t group = 0, row = 0; group < args.groups; ++group) {
    const int64_t end = args.group_ends ? args.group_ends[group] : args.rows;
    for (; row < end; row += blocks.back().rows) {
      const int64_t even = ceil_div(end - row, ceil_div(end - row, most));
      blocks.push_back({group, row, std::min(round_up(even, multiple), end - row)});
    }
  }
  return blocks;
}

// `panel` counts across the whole stack, and `index` along the depth.
FOVEATE_INLINE void widen_scales(const GroupScales& grouped, int64_t panel, int64_t index,
                                 float* wide) {
  const int64_t at = (panel * grouped.count + index) * kPanel;
  if (grouped.type == WeightType::kBfloat16)
    widen_rows(static_cast<const Bfloat16*>(grouped.scales) + at, 1, wide);
  else if (grouped.type == WeightType::kFloat16)
    widen_rows(static_cast<const Float16*>(grouped.scales) + at, 1, wide);
  else
    widen_rows(static_cast<const float*>(grouped.scales) + at, 1, wide);
}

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

// A few rows at a time, since the outputs of many would evict each other from the cache.
inline void finish_block(const LinearArgs& args, RowBlock block, int64_t panel, const float* sums) {
  for (int64_t row = 0; row < block.rows; row += kTileRows) {
    const RowBlock tile{block.group, block.first + row,
                        std::min<int64_t>(kTileRows, block.rows - row)};
    kFinishers[int(args.activation)](args, tile, panel, sums + row * kPanel);
  }
}

// Products on narrowed inputs take two steps: the rows are narrowed once, into memory that the
// threads share, and then multiplied by every panel.
struct NarrowedJob {
  const LinearArgs& args;
  const RowBlock *blocks, *end;
  int8_t* narrowed;
  int64_t row_bytes;

  int8_t* of(const RowBlock& block) const {
    return narrowed + (block.first - blocks->first) * row_bytes;
  }
  const RowBlock& block_with(int64_t row) const {
    const RowBlock* block = blocks;
    for (int64_t count = end - blocks; count > 1; count -= count / 2)
      if (block[count / 2].first <= row) block += count / 2;
    return *block;
  }
};

struct NarrowedPlan {
  int64_t row_bytes, block_rows, row_multiple;
  int64_t tasks_per_row;  // of `narrow`
  Task narrow, multiply;
};

constexpr int64_t kNarrowedBytes = 1 << 23;  // more rows than fit are taken in turns

inline void narrow_and_multiply(const LinearArgs& args, const NarrowedPlan& plan, int threads) {
  const auto blocks = row_blocks(args, plan.block_rows, plan.row_multiple, threads);
  const RowBlock *first = blocks.data(), *last = first + blocks.size();
  for (const RowBlock* end = first; first != last; first = end) {
    int64_t rows = 0;
    for (; end != last && rows * plan.row_bytes < kNarrowedBytes; ++end) rows += end->rows;
    const NarrowedJob job{args, first, end, shared_scratch(rows * plan.row_bytes), plan.row_bytes};
    parallel_for(threads, rows * plan.tasks_per_row, plan.narrow, &job);
    parallel_for(threads, (end - first) * args.panels, plan.multiply, &job);
  }
}
