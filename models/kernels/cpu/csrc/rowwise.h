// Kernels that treat each token alone: the norms, and rotary embedding with the cache write.

constexpr int64_t kRowsPerTask = 32;
constexpr int64_t kLeastRowsPerTask = 4;  // fewer take less time than handing them to a thread

template <class Args, void (*kRow)(const Args&, int64_t row)>
void each_row(const Args& args, int64_t rows, int threads) {
  struct Job {
    const Args& args;
    int64_t rows, step;
    static void run(const void* context, int64_t index) {
      const Job& job = *static_cast<const Job*>(context);
      const int64_t last = std::min((index + 1) * job.step, job.rows);
      for (int64_t row = index * job.step; row < last; ++row) kRow(job.args, row);
    }
  };
  const Job job{args, rows, std::clamp(ceil_div(rows, threads), kLeastRowsPerTask, kRowsPerTask)};
  parallel_for(threads, ceil_div(rows, job.step), Job::run, &job);
}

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

void norm_token(const NormArgs& args, int64_t row) {
  norm_row(args, args.x + row * args.width, args.out + row * args.width);
}

void norm(const NormArgs& args, int threads) {
  each_row<NormArgs, norm_token>(args, args.rows, threads);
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

// The head's RMSNorm, if there is a weight, and then the rotation.
void prepare_head(const RotaryArgs& args, int64_t token, const float* weight, const float* x,
                  float* out) {
  const int64_t rotated = args.rotary_size, half = rotated / 2;
  if (weight) norm_row({x, weight, nullptr, out, 1, args.head_size, args.eps}, x, out);
  else convert(x + rotated, out + rotated, args.head_size - rotated);
  rotate_head(weight ? out : x, args.cos + token * half, args.sin + token * half, half, out);
}

template <class Cached>
void rotate_token(const RotaryArgs& args, int64_t token) {
  const int64_t size = args.head_size;
  const float* head = args.qkv + token * (args.heads + 2 * args.kv_heads) * size;
  for (int64_t h = 0; h < args.heads; ++h, head += size)
    prepare_head(args, token, args.query_norm, head,
                 args.queries + (token * args.heads + h) * size);
  const int64_t block = args.slots[token] / args.block_size;
  const int64_t offset = args.slots[token] % args.block_size;
  float* key = scratch(size);
  for (int64_t h = 0; h < args.kv_heads; ++h, head += size) {
    const int64_t at = ((block * args.kv_heads + h) * args.block_size + offset) * size;
    prepare_head(args, token, args.key_norm, head, key);
    convert(key, static_cast<Cached*>(args.keys) + at, size);
    convert(head + args.kv_heads * size, static_cast<Cached*>(args.values) + at, size);
  }
}

void rotate_and_cache(const RotaryArgs& args, int threads) {
  if (args.cache_type == WeightType::kBfloat16)
    each_row<RotaryArgs, rotate_token<Bfloat16>>(args, args.tokens, threads);
  else
    each_row<RotaryArgs, rotate_token<float>>(args, args.tokens, threads);
}

void rotate_patch(const PackedRotaryArgs& args, int64_t token) {
  const int64_t size = args.head_size, half = size / 2;
  float* head = args.qkv + token * 3 * args.heads * size;
  for (int64_t h = 0; h < 2 * args.heads; ++h, head += size)
    rotate_head(head, args.cos + token * half, args.sin + token * half, half, head);
}

void rotate_packed(const PackedRotaryArgs& args, int threads) {
  each_row<PackedRotaryArgs, rotate_patch>(args, args.tokens, threads);
}
