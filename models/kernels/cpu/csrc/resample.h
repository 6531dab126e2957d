// One pass of a separable resize of 8-bit RGB, in the fixed-point arithmetic that Pillow uses.

constexpr int kWeightBits = 22;
constexpr int64_t kVectorBytes = sizeof(Bits);
constexpr int64_t kChannels = 3;
constexpr int64_t kPixelsAtOnce = 128;  // of each row, so that the transpose stays in the L1 cache

// The weighted sum of `taps` vectors of bytes that lie `stride` apart, each rounded to a byte.
FOVEATE_INLINE Bits blend(const uint8_t* from, int64_t stride, const int32_t* weights,
                          int64_t taps) {
  Bits sums[4] = {};
  for (int64_t tap = 0; tap < taps; ++tap, from += stride) {
    const Bits bytes = load<Bits>(from);
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += (bytes >> 8 * i & 255) * uint32_t(weights[tap]);
  }
  Bits blended{};
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i) {
    Ints value = (Ints)(sums[i] + (1 << (kWeightBits - 1))) >> kWeightBits;
    value = value < 0 ? Ints{} : value;
    value = value > 255 ? Ints{} + 255 : value;
    blended |= (Bits)value << 8 * i;
  }
  return blended;
}

void resample_down(const ResampleArgs& args) {
  const int64_t width = args.columns * kChannels;
  for (int64_t row = 0; row < args.outputs; ++row) {
    const uint8_t* from = args.pixels + args.starts[row] * width;
    for (int64_t at = 0; at < width; at += kVectorBytes) {
      const int64_t x = std::min(at, width - kVectorBytes);  // the last overlaps the one before
      const Bits bytes = blend(from + x, width, args.weights + row * args.taps, args.taps);
      std::memcpy(args.out + row * width + x, &bytes, kVectorBytes);
    }
  }
}

// A few rows are transposed, so that each lane holds a pixel of a different row.
void resample_across(const ResampleArgs& args) {
  auto* turned = reinterpret_cast<uint8_t*>(scratch((args.columns + args.outputs) * kLanes));
  uint8_t* blended = turned + args.columns * kVectorBytes;
  // Copying four bytes is faster than three. The spare one is overwritten, or never used.
  const auto copy_pixels = [](uint8_t* to, int64_t to_step, const uint8_t* from, int64_t from_step,
                              int64_t count) {
    for (; count > 1; --count, to += to_step, from += from_step) std::memcpy(to, from, 4);
    std::memcpy(to, from, kChannels);
  };
  for (int64_t first = 0; first < args.rows; first += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, args.rows - first);
    for (int64_t x = 0; x < args.columns; x += kPixelsAtOnce)
      for (int64_t lane = 0; lane < rows; ++lane)
        copy_pixels(turned + x * kVectorBytes + 4 * lane, kVectorBytes,
                    args.pixels + ((first + lane) * args.columns + x) * kChannels, kChannels,
                    std::min(kPixelsAtOnce, args.columns - x));
    for (int64_t x = 0; x < args.outputs; ++x) {
      const Bits bytes = blend(turned + args.starts[x] * kVectorBytes, kVectorBytes,
                               args.weights + x * args.taps, args.taps);
      std::memcpy(blended + x * kVectorBytes, &bytes, kVectorBytes);
    }
    for (int64_t x = 0; x < args.outputs; x += kPixelsAtOnce)
      for (int64_t lane = 0; lane < rows; ++lane)
        copy_pixels(args.out + ((first + lane) * args.outputs + x) * kChannels, kChannels,
                    blended + x * kVectorBytes + 4 * lane, kVectorBytes,
                    std::min(kPixelsAtOnce, args.outputs - x));
  }
}

// Single-threaded, since each image already has a thread.
void resample(const ResampleArgs& args, int) {
  args.across ? resample_across(args) : resample_down(args);
}
