// Kernels that treat each token alone: the norms, and rotary embedding with the cache write.

constexpr int64_t kRowsPerTask = 32;

void norm_row(const NormArgs& args, const float* x, float* out) {
  const int64_t width = args.width, whole = width / kLanes * kLanes;
  float mean = 0;
  if (args.bias) {
    Vec sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load_some(x + i, width - i);
    mean = sum_lanes(sums) / width;
  }
  Vec squares{};
  for (int64_t i = 0; i < whole; i += kLanes) {
    Vec centred = load(x + i) - mean;
    squares += centred * centred;
  }
  float total = sum_lanes(squares);
  for (int64_t i = whole; i < width; ++i) total += (x[i] - mean) * (x[i] - mean);
  const float scale = 1.f / std::sqrt(total / width + float(args.eps));
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    Vec value = (load_some(x + i, left) - mean) * scale * load_some(args.weight + i, left);
    if (args.bias) value += load_some(args.bias + i, left);
    store_some(out + i, value, left);
  }
}

void norm_task(const void* context, int64_t index) {
  const auto& args = *static_cast<const NormArgs*>(context);
  const int64_t last = std::min((index + 1) * kRowsPerTask, args.rows);
  for (int64_t row = index * kRowsPerTask; row < last; ++row)
    norm_row(args, args.x + row * args.width, args.out + row * args.width);
}

void norm(const NormArgs& args, int threads) {
  parallel_for(threads, ceil_div(args.rows, kRowsPerTask), norm_task, &args);
}

// Dimension i is paired with i + half. `out` may be `x`.
void rotate_head(const float* x, const float* cos, const float* sin, int64_t half, float* out) {
#pragma GCC ivdep
  for (int64_t i = 0; i < half; ++i) {
    const float first = x[i], second = x[half + i];
    out[i] = first * cos[i] - second * sin[i];
    out[half + i] = second * cos[i] + first * sin[i];
  }
}

// Writes the head's RMSNorm to `out`, if there is a weight. Returns the head to rotate.
const float* normed_head(const RotaryArgs& args, const float* weight, const float* x, float* out) {
  if (!weight) return x;
  norm_row({x, weight, nullptr, out, 1, args.head_size, args.eps}, x, out);
  return out;
}

void rotary_task(const void* context, int64_t index) {
  const auto& args = *static_cast<const RotaryArgs*>(context);
  const int64_t size = args.head_size, half = size / 2;
  const int64_t last = std::min((index + 1) * kRowsPerTask, args.tokens);
  for (int64_t token = index * kRowsPerTask; token < last; ++token) {
    const float* head = args.qkv + token * (args.heads + 2 * args.kv_heads) * size;
    const float *cos = args.cos + token * half, *sin = args.sin + token * half;
    for (int64_t h = 0; h < args.heads; ++h, head += size) {
      float* query = args.queries + (token * args.heads + h) * size;
      rotate_head(normed_head(args, args.query_norm, head, query), cos, sin, half, query);
    }
    const int64_t block = args.slots[token] / args.block_size;
    const int64_t offset = args.slots[token] % args.block_size;
    for (int64_t h = 0; h < args.kv_heads; ++h, head += size) {
      const int64_t at = ((block * args.kv_heads + h) * args.block_size + offset) * size;
      float* key = args.keys + at;
      rotate_head(normed_head(args, args.key_norm, head, key), cos, sin, half, key);
      std::memcpy(args.values + at, head + args.kv_heads * size, size * sizeof(float));
    }
  }
}

void rotate_and_cache(const RotaryArgs& args, int threads) {
  parallel_for(threads, ceil_div(args.tokens, kRowsPerTask), rotary_task, &args);
}

void packed_rotary_task(const void* context, int64_t index) {
  const auto& args = *static_cast<const PackedRotaryArgs*>(context);
  const int64_t size = args.head_size, half = size / 2;
  const int64_t last = std::min((index + 1) * kRowsPerTask, args.tokens);
  for (int64_t token = index * kRowsPerTask; token < last; ++token) {
    float* head = args.qkv + token * 3 * args.heads * size;
    for (int64_t h = 0; h < 2 * args.heads; ++h, head += size)
      rotate_head(head, args.cos + token * half, args.sin + token * half, half, head);
  }
}

void rotate_packed(const PackedRotaryArgs& args, int threads) {
  parallel_for(threads, ceil_div(args.tokens, kRowsPerTask), packed_rotary_task, &args);
}
