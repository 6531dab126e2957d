// Lays a matrix out in panels, when a model loads.

// The source row of a panel's column, or null for padding.
const uint8_t* source_row(const PackArgs& args, int64_t panel, int64_t column) {
  const int64_t halves = args.gated ? 2 : 1, width = kPanel / halves, outputs = args.rows / halves;
  const int64_t output = panel % args.panels * width + column % width;
  const int64_t row = panel / args.panels * args.rows + column / width * outputs + output;
  return output < outputs ? args.source + row * args.row_stride : nullptr;
}

// The largest norm of any column's half, for each span of int8 words. See dot.h.
void measure_norms(const PackArgs& args, const uint32_t* words, float* norms) {
  for (int64_t first = 0; first < args.depth; first += args.span / 4) {
    Vec largest{};
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Vec squares[2] = {};
      for (int64_t word = first; word < first + args.span / 4; ++word) {
        const Bits bytes = load<Bits>(words + word * kPanel + lane) ^ kOffsetBytes;
        FOVEATE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Vec value = __builtin_convertvector((Ints)(bytes << (24 - 8 * i)) >> 24, Vec);
          squares[i / 2] += value * value;
        }
      }
      largest = larger(largest, larger(squares[0], squares[1]));
    }
    *norms++ = std::sqrt(largest_lane(largest)) * 1.0001f;  // room for the scales' rounding errors
  }
}

template <class Unit>
void pack_task(const void* context, int64_t panel) {
  const auto& args = *static_cast<const PackArgs*>(context);
  constexpr int64_t kSize = sizeof(Unit), kUnitsAtOnce = 4096 / kSize / kLanes;  // in the L1 cache
  Unit* to = static_cast<Unit*>(args.out) + panel * args.depth * kPanel;
  const Unit flip = args.type == WeightType::kInt8Words ? Unit(kOffsetBytes) : 0;
  const uint8_t* rows[kPanel];
  for (int column = 0; column < kPanel; ++column) {
    const int pair = column / (2 * kLanes) * 2 * kLanes;  // see `widen` for bfloat16
    const int interleaved = pair + column % kLanes * 2 + column / kLanes % 2;
    rows[args.type == WeightType::kBfloat16 ? interleaved : column] =
        source_row(args, panel, column);
  }
  for (int64_t first = 0; first < args.depth; first += kUnitsAtOnce)
    for (int column = 0; column < kPanel; ++column) {
      const uint8_t* row = rows[column];
      const int64_t end = std::min(first + kUnitsAtOnce, args.depth),
                    bytes = row ? args.row_bytes : 0;
      int64_t k = first;
      _Pragma("GCC unroll 4")
      for (const int64_t whole = std::min(end, bytes / kSize); k < whole; ++k)
        to[k * kPanel + column] = load<Unit>(row + k * kSize) ^ flip;
      for (; k < end; ++k) {
        Unit rest = 0;
        if (k * kSize < bytes) std::memcpy(&rest, row + k * kSize, bytes - k * kSize);
        to[k * kPanel + column] = rest ^ flip;
      }
    }
  if constexpr (kSize == 4)
    if (args.norms) measure_norms(args, to, args.norms + panel * args.depth * 4 / args.span);
}

void pack(const PackArgs& args, int threads) {
  const bool is_short = args.type == WeightType::kBfloat16 || args.type == WeightType::kFloat16;
  const bool is_byte = args.type == WeightType::kInt8 || args.type == WeightType::kFloat8;
  const Task task = is_byte    ? pack_task<uint8_t>
                    : is_short ? pack_task<uint16_t>
                               : pack_task<uint32_t>;
  parallel_for(threads, args.matrices * args.panels, task, &args);
}
