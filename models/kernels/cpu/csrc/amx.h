// The products of integer_linear.h and bfloat16_linear.h on AMX tiles. A panel is four tiles wide.

constexpr int kAmxRows = 16;
constexpr int64_t kPanelBytes = kPanel * sizeof(uint32_t);

// GCC's tile intrinsics do not declare the memory that they use.
FOVEATE_INLINE void order_memory(const void* used) { asm volatile("" : : "r"(used) : "memory"); }

// Configures this thread's tiles for one task, since torch may use them in between.
class Tiles {
 public:
  struct Shape {
    int64_t rows, bytes;
  };

  explicit Tiles(const Shape (&shapes)[8], bool is_needed = true) : is_needed_(is_needed) {
    if (!is_needed) return;
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.bytes[tile] = shapes[tile].bytes;
      config.rows[tile] = shapes[tile].rows;
    }
    order_memory(&config);
    _tile_loadconfig(&config);
    order_memory(&config);
  }
  Tiles(const Tiles&) = delete;
  ~Tiles() {
    if (is_needed_) _tile_release();
  }

 private:
  bool is_needed_;
};

// Tiles 0 to 2 take turns to hold sums, 3 holds rows, and 4 to 7 hold the span's columns.
class TileProducts {
 public:
  TileProducts(int64_t span, int64_t rows)
      : tiles_({{16, 64}, {16, 64}, {16, 64}, {16, span},
                {span / 4, 64}, {span / 4, 64}, {span / 4, 64}, {span / 4, 64}},
               rows >= kAmxRows) {}

  void add(const ByteRows& a, int64_t rows, const WordColumns& b, float* c) {
    const int64_t whole = rows / kAmxRows * kAmxRows;
    if (whole) {
      order_memory(b.data);
      _tile_loadd(4, b.data, kPanelBytes);
      _tile_loadd(5, b.data + 16, kPanelBytes);
      _tile_loadd(6, b.data + 32, kPanelBytes);
      _tile_loadd(7, b.data + 48, kPanelBytes);
    }
    // Each tile's sums are scaled while the next is multiplied.
    for (int64_t row = 0; row <= whole; row += kAmxRows) {
      if (row < whole) multiply(a.after(row), sums_[row / kAmxRows % 2]);
      if (const int64_t last = row - kAmxRows; last >= 0)
        add_scaled(sums_[last / kAmxRows % 2], a.scales + last, b, c + last * kPanel);
    }
    dot_panel<false>(a.after(whole), rows - whole, b, c + whole * kPanel);
  }

 private:
  static FOVEATE_INLINE void multiply(ByteRows a, uint32_t* sums) {
    order_memory(sums);
    _tile_loadd(3, a.data, a.row);
    _tile_zero(0);
    _tile_dpbsud(0, 3, 4);
    _tile_zero(1);
    _tile_dpbsud(1, 3, 5);
    _tile_zero(2);
    _tile_dpbsud(2, 3, 6);
    _tile_stored(0, sums, kPanelBytes);
    _tile_zero(0);
    _tile_dpbsud(0, 3, 7);
    _tile_stored(1, sums + 16, kPanelBytes);
    _tile_stored(2, sums + 32, kPanelBytes);
    _tile_stored(0, sums + 48, kPanelBytes);
    order_memory(sums);
  }

  // The same arithmetic as the end of `dot_tile`.
  static FOVEATE_INLINE void add_scaled(const uint32_t* sums, const RowScale* rows,
                                        const WordColumns& b, float* c) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const Vec scale = b.scales ? load(b.scales + i) : splat(1);
      const Vec zero = b.zeros ? load(b.zeros + i) : Vec{};
      for (int r = 0; r < kAmxRows; ++r) {
        const RowScale row = rows[r];
        Vec sum = sums_as_floats((Sums)(load<Bits>(sums + r * kPanel + i) + row.start));
        if (b.zeros) sum -= zero * row.total;
        if (b.scales) sum *= scale;
        store(c + r * kPanel + i, load(c + r * kPanel + i) + sum * row.scale);
      }
    }
  }

  Tiles tiles_;
  alignas(kCacheLine) uint32_t sums_[2][kAmxRows * kPanel];
};

// Up to 32 rows at a time. Tiles 0 to 3 hold their sums for half a panel, 4 and 5 the rows, and 6
// and 7 the columns. An odd row is left to the vector registers.
void multiply_pairs_in_tiles(PairRows a, int64_t rows, const uint32_t* b, int64_t words, float* c) {
  while (rows > 1) {
    const int64_t top = std::min<int64_t>(kAmxRows, rows / 2), count = 2 * top;
    const Tiles tiles({{top, 64}, {top, 64}, {top, 64}, {top, 64},
                       {top, 64}, {top, 64}, {16, 64}, {16, 64}});
    for (; rows >= count; rows -= count, a.data += count * a.stride, c += count * kPanel)
      for (int column = 0; column < kPanel; column += 32) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (int64_t word = 0; word < words; word += 16) {
          _tile_loadd(4, a.data + 4 * word, a.stride);
          _tile_loadd(6, b + word * kPanel + column, kPanelBytes);
          _tile_dpbf16ps(0, 4, 6);
          _tile_loadd(7, b + word * kPanel + column + 16, kPanelBytes);
          _tile_dpbf16ps(1, 4, 7);
          _tile_loadd(5, a.data + top * a.stride + 4 * word, a.stride);
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, c + column, kPanelBytes);
        _tile_stored(1, c + column + 16, kPanelBytes);
        _tile_stored(2, c + top * kPanel + column, kPanelBytes);
        _tile_stored(3, c + top * kPanel + column + 16, kPanelBytes);
        order_memory(c);
      }
  }
  multiply_pairs<1>(a, rows, b, words, c);
}
