// The gated delta-net: its convolution, its recurrence and its output gate.

// The convolution's input `lag` tokens before this one. Null stands for zeros.
const float* earlier_input(const ConvArgs& args, int64_t token, int64_t lag) {
  for (; lag && args.batch.reads[token] == kPreviousToken; --lag) --token;
  if (!lag) return args.x + token * args.channels;
  const int64_t slot = args.batch.reads[token];
  if (slot == kNoSlot) return nullptr;
  return args.cache + ((slot + 1) * (args.taps - 1) - lag) * args.channels;
}

void conv_row(const ConvArgs& args, int64_t token) {
  const int64_t channels = args.channels, slot = args.batch.writes[token];
  float* out = args.out + token * channels;
  std::fill_n(out, channels, 0.f);
  for (int64_t lag = 0; lag < args.taps; ++lag) {
    const float* input = earlier_input(args, token, lag);
    const float* tap = args.weight + (args.taps - 1 - lag) * channels;
    for (int64_t i = 0; input && i < channels; i += kLanes) {
      const int64_t left = channels - i;
      const Vec term = load_some(input + i, left) * load_some(tap + i, left);
      store_some(out + i, load_some(out + i, left) + term, left);
    }
    if (slot == kNoSlot || lag == args.taps - 1) continue;
    float* kept = args.cache + ((slot + 1) * (args.taps - 1) - 1 - lag) * channels;
    if (input) std::memmove(kept, input, channels * sizeof(float));
    else std::fill_n(kept, channels, 0.f);
  }
  for (int64_t i = 0; i < channels; i += kLanes)
    store_some(out + i, activate(load_some(out + i, channels - i), args.activation), channels - i);
}

void causal_conv(const ConvArgs& args, int threads) {
  each_row<ConvArgs, conv_row>(args, args.batch.tokens, threads);
}

// What one token does to one head's memory, of [key_size, value_size].
struct DeltaUpdate {
  const float *query, *key, *value;  // the query and key are normalised
  const float* before;
  float *after, *out;  // `after` may be `before`
  int64_t key_size, value_size;
  float kept, strength, overlap;  // `overlap` is query . key
};

// Updates kVectors vectors of columns. `count` is below kLanes only at the end of a row.
// One pass reads the old memory with both the key and the query, and a second writes the new.
template <int kVectors>
FOVEATE_INLINE void update_columns(const DeltaUpdate update, int64_t first, int64_t count) {
  Vec recalled[kVectors] = {}, answers[kVectors] = {}, changes[kVectors];
  for (int64_t row = 0; row < update.key_size; ++row) {
    const float* before = update.before + row * update.value_size + first;
    FOVEATE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec memory = load_some(before + v * kLanes, count);
      recalled[v] += memory * update.key[row];
      answers[v] += memory * update.query[row];
    }
  }
  FOVEATE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int64_t at = first + v * kLanes;
    const Vec error = load_some(update.value + at, count) - recalled[v] * update.kept;
    changes[v] = error * update.strength;
    store_some(update.out + at, answers[v] * update.kept + changes[v] * update.overlap, count);
  }
  for (int64_t row = 0; row < update.key_size; ++row) {
    const float key = update.key[row];
    FOVEATE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = row * update.value_size + first + v * kLanes;
      const Vec memory = load_some(update.before + at, count) * update.kept + changes[v] * key;
      store_some(update.after + at, memory, count);
    }
  }
}

void update_memory(const DeltaUpdate& update) {
  int64_t first = 0;
  for (; first + 4 * kLanes <= update.value_size; first += 4 * kLanes)
    update_columns<4>(update, first, kLanes);
  for (; first < update.value_size; first += kLanes)
    update_columns<1>(update, first, update.value_size - first);
}

float dot_product(const float* a, const float* b, int64_t size) {
  Vec sums{};
  for (int64_t i = 0; i < size; i += kLanes)
    sums += load_some(a + i, size - i) * load_some(b + i, size - i);
  return sum_lanes(sums);
}

void scale_to_length(const float* x, int64_t size, float length, float* out) {
  const float scale = length / std::sqrt(dot_product(x, x, size) + 1e-6f);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale;
}

struct DeltaWork {
  const DeltaArgs& args;
  std::vector<int64_t> starts;  // of the runs, and then the number of tokens
};

void delta_task(const void* context, int64_t index) {
  const auto& work = *static_cast<const DeltaWork*>(context);
  const DeltaArgs& args = work.args;
  const int64_t run = index / args.heads, head = index % args.heads;
  const int64_t key_size = args.key_size, value_size = args.value_size;
  const int64_t size = key_size * value_size, keys_width = args.key_heads * key_size;
  float* unsaved = scratch(size + 2 * key_size);  // the memory after a token that has no slot
  float *query = unsaved + size, *key = query + key_size;
  const auto in_slot = [&](int64_t slot) {
    return slot == kNoSlot ? unsaved : args.cache + (slot * args.heads + head) * size;
  };
  const float* before = in_slot(args.batch.reads[work.starts[run]]);
  if (before == unsaved) std::fill_n(unsaved, size, 0.f);
  else prefetch(before, 0, size);  // in order, since the update goes down the columns
  for (int64_t token = work.starts[run]; token < work.starts[run + 1]; ++token) {
    const float* qkv = args.qkv + token * (2 * keys_width + args.heads * value_size);
    const float* own = qkv + head / (args.heads / args.key_heads) * key_size;
    scale_to_length(own, key_size, 1.f / std::sqrt(float(key_size)), query);
    scale_to_length(own + keys_width, key_size, 1.f, key);
    const float b = args.gates[token * 2 * args.heads + head];
    const float a = args.gates[(token * 2 + 1) * args.heads + head] + args.biases[head];
    const float decay = args.rates[head] * (a > 20.f ? a : std::log1p(std::exp(a)));
    const float kept = decay > 50.f ? 0.f : std::exp(-decay);  // subnormal numbers are slow
    float* after = in_slot(args.batch.writes[token]);
    update_memory({query, key, qkv + 2 * keys_width + head * value_size, before, after,
                   args.out + (token * args.heads + head) * value_size, key_size, value_size, kept,
                   1.f / (1.f + std::exp(-b)), dot_product(query, key, key_size)});
    before = after;
  }
}

void delta_rule(const DeltaArgs& args, int threads) {
  DeltaWork work{args, {}};
  for (int64_t token = 0; token <= args.batch.tokens; ++token)
    if (token == args.batch.tokens || args.batch.reads[token] != kPreviousToken)
      work.starts.push_back(token);
  parallel_for(threads, (work.starts.size() - 1) * args.heads, delta_task, &work);
}

void gate_row(const GateArgs& args, int64_t row) {
  for (int64_t i = 0; i < args.width; i += kLanes) {
    const int64_t at = row * args.width + i, left = args.width - i;
    Vec value = load_some(args.x + at, left);
    if (args.gates) {
      const Vec gate =
          args.gate_width == 1 ? splat(args.gates[row]) : load_some(args.gates + at, left);
      value = times_sigmoid(args.silu ? value * gate : value, gate);
    }
    if (args.residual) value += load_some(args.residual + at, left);
    store_some(args.out + at, value, left);
  }
}

void gate(const GateArgs& args, int threads) {
  each_row<GateArgs, gate_row>(args, args.rows, threads);
}
