// Linear layers on bfloat16 weights and inputs, with float32 sums. A word holds two inputs.

constexpr int64_t kBfloat16Span = 32;  // the depth is padded to whole AMX tiles
constexpr int64_t kBfloat16BlockRows = 96;

void round_row_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const NarrowedJob*>(context);
  const int64_t depth = job.args.depth;
  auto* to = reinterpret_cast<Bfloat16*>(job.narrowed + index * job.row_bytes);
  convert(job.args.x + (job.blocks->first + index) * depth, to, depth);
  std::memset(to + depth, 0, job.row_bytes - depth * sizeof(Bfloat16));
}

struct PairRows {
  const int8_t* data;
  int64_t stride;  // in bytes
};

// c[rows, kPanel] = a[rows, words] b[words, kPanel]
template <int kRows = kTileRows>
void multiply_pairs(PairRows a, int64_t rows, const uint32_t* b, int64_t words, float* c) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.stride, c += kRows * kPanel) {
    Vec sums[kRows][kPanelVectors] = {};
    for (int64_t word = 0; word < words; ++word) {
      Bits columns[kPanelVectors];
      FOVEATE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const uint32_t* own = b + word * kPanel + v * kLanes;
        __builtin_prefetch((const void*)(uintptr_t(own) + kPrefetchBytes));
        columns[v] = load<Bits>(own);
      }
      FOVEATE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Bits row = Bits{} + load<uint32_t>(a.data + r * a.stride + 4 * word);
        FOVEATE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[r][v] =
              (Vec)_mm512_dpbf16_ps((__m512)sums[r][v], (__m512bh)row, (__m512bh)columns[v]);
      }
    }
    FOVEATE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FOVEATE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) store(c + r * kPanel + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (kRows > 1)
    if (rows) multiply_pairs<kRows - 1>(a, rows, b, words, c);
}

using PairProduct = void (*)(PairRows a, int64_t rows, const uint32_t* b, int64_t words, float* c);

template <PairProduct kMultiply>
void bfloat16_task(const void* context, int64_t index) {
  const auto& job = *static_cast<const NarrowedJob*>(context);
  const LinearArgs& args = job.args;
  const RowBlock block = job.blocks[index / args.panels];
  const int64_t panel = index % args.panels, words = round_up(args.depth, kBfloat16Span) / 2;
  const auto* weight = static_cast<const uint32_t*>(args.weight) +
                       (block.group * args.panels + panel) * words * kPanel;
  float* sums = scratch(kBfloat16BlockRows * kPanel);
  kMultiply({job.of(block), job.row_bytes}, block.rows, weight, words, sums);
  finish_block(args, block, panel, sums);
}

template <PairProduct kMultiply>
void bfloat16_linear(const LinearArgs& args, int threads) {
  // An odd number of cache lines, so that a tile's rows fall in different sets of the cache.
  const int64_t row_bytes = (ceil_div(args.depth, kBfloat16Span) | 1) * kCacheLine;
  const NarrowedPlan plan{
      row_bytes, kBfloat16BlockRows, 32, 1, round_row_task, bfloat16_task<kMultiply>};
  narrow_and_multiply(args, plan, threads);
}
