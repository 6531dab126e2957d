// LoRA: adds each row's own low-rank product to a finished matrix product, then activates it.

constexpr int kLoraTileRows = 4;
constexpr int64_t kLoraRowsPerTask = 16;

// reduced[row][r] = x[row] . a[r], with `max_rank` between the rows of `reduced`.
template <int kRows>
void lora_shrink(const LoraArgs& args, const float* x, const float* a, int64_t rank,
                 float* reduced) {
  constexpr int kRanks = 2 * kLoraTileRows / kRows;  // enough sums to hide an FMA's latency
  const int64_t depth = args.depth, whole = depth / kLanes * kLanes;
  for (int64_t first = 0; first < rank; first += kRanks) {
    const float* rows_of_a[kRanks];
    for (int r = 0; r < kRanks; ++r) rows_of_a[r] = a + std::min(first + r, rank - 1) * depth;
    Vec sums[kRows][kRanks] = {};
    for (int64_t i = 0; i < whole; i += kLanes) {
      FOVEATE_UNROLL
      for (int r = 0; r < kRanks; ++r) {
        const Vec weights = load(rows_of_a[r] + i);
        FOVEATE_UNROLL
        for (int row = 0; row < kRows; ++row) sums[row][r] += load(x + row * depth + i) * weights;
      }
    }
    float totals[kRows][kRanks];
    FOVEATE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FOVEATE_UNROLL
      for (int r = 0; r < kRanks; ++r) totals[row][r] = sum_lanes(sums[row][r]);
    }
    for (int row = 0; row < kRows; ++row)
      for (int r = 0; r < kRanks && first + r < rank; ++r) {
        for (int64_t i = whole; i < depth; ++i)
          totals[row][r] += x[row * depth + i] * rows_of_a[r][i];
        reduced[row * args.max_rank + first + r] = totals[row][r];
      }
  }
}

// product[row][column] += reduced[row] . b[:, column], for the columns from `start` to `end`.
template <int kRows>
void lora_expand(const LoraArgs& args, const float* reduced, const float* b, int64_t rank,
                 int64_t start, int64_t end, float* product) {
  constexpr int kVectors = 2 * kLoraTileRows / kRows;
  const int64_t width = args.columns;
  int64_t column = start;
  for (; column + kVectors * kLanes <= end; column += kVectors * kLanes) {
    Vec sums[kRows][kVectors] = {};
    for (int64_t r = 0; r < rank; ++r) {
      FOVEATE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec weights = load(b + r * width + column + v * kLanes);
        FOVEATE_UNROLL
        for (int row = 0; row < kRows; ++row)
          sums[row][v] += reduced[row * args.max_rank + r] * weights;
      }
    }
    FOVEATE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FOVEATE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = product + row * width + column + v * kLanes;
        store(at, load(at) + sums[row][v]);
      }
    }
  }
  for (; column < end; column += kLanes)
    for (int row = 0; row < kRows; ++row) {
      Vec sum{};
      for (int64_t r = 0; r < rank; ++r)
        sum += reduced[row * args.max_rank + r] * load_some(b + r * width + column, end - column);
      float* at = product + row * width + column;
      store_some(at, load_some(at, end - column) + sum, end - column);
    }
}

template <int kRows>
void lora_tile(const LoraArgs& args, int64_t row, int64_t slot) {
  float* reduced = scratch(kRows * args.max_rank);
  const float* b = args.b + slot * args.max_rank * args.columns;
  for (int64_t part = 0; part < args.parts; ++part) {
    const int64_t matrix = slot * args.parts + part, rank = args.ranks[matrix];
    if (!rank) continue;
    const float* a = args.a + matrix * args.max_rank * args.depth;
    lora_shrink<kRows>(args, args.x + row * args.depth, a, rank, reduced);
    lora_expand<kRows>(args, reduced, b, rank, args.part_starts[part], args.part_starts[part + 1],
                       args.product + row * args.columns);
  }
}

void lora_activate(const LoraArgs& args, int64_t row) {
  const int64_t width = args.gated ? args.columns / 2 : args.columns;
  const float* product = args.product + row * args.columns;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = activate(load_some(product + i, width - i), args.activation);
    if (args.gated) value *= load_some(product + width + i, width - i);
    if (args.residual) value += load_some(args.residual + row * width + i, width - i);
    store_some(args.out + row * width + i, value, width - i);
  }
}

struct LoraJob {
  const LoraArgs& args;
  int64_t rows_per_task;
};

void lora_task(const void* context, int64_t index) {
  const auto& [args, rows_per_task] = *static_cast<const LoraJob*>(context);
  const bool is_finished =
      args.activation == Activation::kNone && !args.residual && args.out == args.product;
  const int64_t last = std::min((index + 1) * rows_per_task, args.rows);
  for (int64_t row = index * rows_per_task; row < last;) {
    const int64_t slot = args.row_slots[row * args.slot_stride];
    int64_t same = 1;
    while (same < kLoraTileRows && row + same < last &&
           args.row_slots[(row + same) * args.slot_stride] == slot)
      ++same;
    const int64_t end = row + (same == kLoraTileRows ? same : 1);
    if (slot >= 0)
      same == kLoraTileRows ? lora_tile<kLoraTileRows>(args, row, slot)
                            : lora_tile<1>(args, row, slot);
    for (; row < end; ++row)
      if (!is_finished) lora_activate(args, row);
  }
}

void add_lora(const LoraArgs& args, int threads) {
  const LoraJob job{args, std::clamp<int64_t>(args.rows / (2 * threads), 1, kLoraRowsPerTask)};
  parallel_for(threads, ceil_div(args.rows, job.rows_per_task), lora_task, &job);
}
