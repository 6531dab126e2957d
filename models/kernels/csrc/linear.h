// Linear layers on packed weights of 8, 16 or 32 bits, with bias, activation, gate and residual
// applied while the sums are still in the cache.

// A block of rows and a stretch of one panel stay in the L2 cache together.
constexpr int64_t kBlockRows = 16 * kTileRows;
constexpr int64_t kBlockDepth = 1024;

struct RowBlock {
  int64_t group, first, rows;
};

struct LinearJob {
  const LinearArgs& args;
  const RowBlock* blocks;
  int64_t panels_per_task, tasks_per_block;
};

void scale_panel(const float* scales, int64_t rows, float* sums) {
  for (; rows; --rows, sums += kPanel)
    for (int i = 0; i < kPanel; i += kLanes) store(sums + i, load(sums + i) * load(scales + i));
}

void finish_panel(const LinearArgs& args, RowBlock block, int64_t panel, const float* sums) {
  const int64_t width = args.gated ? kPanel / 2 : kPanel;
  const int64_t columns = std::min(width, args.columns - panel * width);
  const float* bias = args.bias ? args.bias + panel * kPanel : nullptr;
  const Activation activation = args.activation;
  for (int64_t row = 0; row < block.rows; ++row, sums += kPanel) {
    const int64_t at = (block.first + row) * args.columns + panel * width;
    for (int64_t i = 0; i < columns; i += kLanes) {
      Vec value = activate(load(sums + i) + (bias ? load(bias + i) : Vec{}), activation);
      if (args.gated) value *= load(sums + width + i) + (bias ? load(bias + width + i) : Vec{});
      if (args.residual) value += load_some(args.residual + at + i, columns - i);
      store_some(args.out + at + i, value, columns - i);
    }
  }
}

template <class Weight>
void linear_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const LinearJob*>(context);
  const LinearArgs& args = job.args;
  const RowBlock block = job.blocks[index / job.tasks_per_block];
  const int64_t first = index % job.tasks_per_block * job.panels_per_task;
  const int64_t last = std::min(first + job.panels_per_task, args.panels);
  alignas(64) float sums[kBlockRows * kPanel];
  for (int64_t panel = first; panel < last; ++panel) {
    const int64_t column = (block.group * args.panels + panel) * kPanel;
    const Weight* weight = static_cast<const Weight*>(args.weight) + column * args.depth;
    for (int64_t k = 0; k < args.depth; k += kBlockDepth) {
      Strided x{args.x + block.first * args.depth + k, args.depth, 1};
      const int64_t depth = std::min(kBlockDepth, args.depth - k);
      multiply_panel(x, block.rows, weight + k * kPanel, depth, sums, k > 0);
    }
    if (args.scales) scale_panel(args.scales + column, block.rows, sums);
    finish_panel(args, block, panel, sums);
  }
}

void linear(const LinearArgs& args, int threads) {
  std::vector<RowBlock> blocks;
  for (int64_t group = 0, row = 0; group < args.groups; ++group) {
    const int64_t end = args.group_ends ? args.group_ends[group] : args.rows;
    for (; row < end; row += blocks.back().rows)
      blocks.push_back({group, row, std::min(kBlockRows, end - row)});
  }
  // Long runs of panels stream well; several tasks a thread even out cores of unequal speed.
  const int64_t count = blocks.size();
  const int64_t run = std::clamp<int64_t>(count * args.panels / (8 * threads), 1, 512 / kPanel);
  const LinearJob job{args, blocks.data(), run, ceil_div(args.panels, run)};
  const Task task = args.type == WeightType::kBfloat16  ? linear_task<Bfloat16>
                    : args.type == WeightType::kFloat16 ? linear_task<Float16>
                    : args.type == WeightType::kInt8    ? linear_task<int8_t>
                                                        : linear_task<float>;
  parallel_for(threads, count * job.tasks_per_block, task, &job);
}
