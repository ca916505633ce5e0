// Attention in float32, one tile of scores at a time, so that they stay in cache. With ' for a transpose, and
// `noise` N for dropout's factors (0 or 1 / (1 - p)):
//   P = softmax(scale Q K' + bias)     O = (P * N) V
//   dS = scale P * (dO V' * N - rowsum(dO * O))     dQ = dS K     dK = dS' Q     dV = (P * N)' dO
// `stats` is [batch, heads, queries, 2]: each row's maximum and sum exp(s - maximum). A task is one query
// head. With `spans`, the examples' rows lie end to end in a batch of one. `bias` and `noise` stay padded.
#include "core/scratch.h"
#include "core/softmax.h"
#include "layers/gemm.h"

namespace ha {
namespace {

// A tile of scores. The padding keeps its rows out of one another's cache sets.
constexpr i64 kQueries = 64, kKeys = 256, kScoreStride = kKeys + kLine;
// Mirrors `_MAX_HEAD_DIM` in hyperacc/ops/layers/attention/flash.py.
constexpr i64 kMaxHeadDim = 256;

// The rows of one head.
struct Matrix {
  float* data;
  i64 stride;

  float* operator[](i64 row) const { return data + row * stride; }
  Matrix from(i64 row, i64 column = 0) const { return {data ? (*this)[row] + column : nullptr, stride}; }
};

// A tensor [batch, heads, rows, values] by its first three strides. The last is 1.
struct Array {
  float* data;
  i64 batch, head, row;

  Matrix at(i64 b, i64 h) const {
    return data ? Matrix{data + b * batch + h * head, row} : Matrix{nullptr, 0};
  }
};

// The positions of one example that have rows, and the first of those rows.
struct Span {
  i64 start, end, row;
};

// Filled by `_run` in hyperacc/ops/layers/attention/flash.py.
// `group` query heads share a key head. The gradients of keys and values have a head for each query head.
struct Problem {
  i64 batch, heads, group, queries, keys, head_dim, causal;
  // Null, or for each example that of its queries and that of its keys.
  const Span* spans;
  Array q, k, v, bias, noise, out, stats, grad, dq, dk, dv;
};

// The part of one head that is computed: `queries` rows from `top` on, by `keys` columns from `left` on.
// Its methods count queries and keys from that corner.
struct Window {
  i64 top, queries, left, keys, head_dim, causal;

  // How many of the `count` keys from `first` on a query attends to.
  i64 visible(i64 query, i64 first, i64 count) const {
    return causal ? std::min(count, top + query + 1 - left - first) : count;
  }
};

// Where one example is: its place in the batch, and its first query's and first key's rows there.
struct Origin {
  i64 batch, query, key;
};

Window window_of(const Problem& p, i64 b) {
  if (!p.spans) return {0, p.queries, 0, p.keys, p.head_dim, p.causal};
  const Span queries = p.spans[2 * b], keys = p.spans[2 * b + 1];
  return {queries.start, queries.end - queries.start, keys.start, keys.end - keys.start, p.head_dim,
          p.causal};
}

Origin origin_of(const Problem& p, i64 b) {
  return p.spans ? Origin{0, p.spans[2 * b].row, p.spans[2 * b + 1].row} : Origin{b, 0, 0};
}

void clear(Matrix m, i64 first, i64 end, i64 width) {
  for (i64 row = first; row < end; ++row) std::fill_n(m[row], width, 0.0f);
}

struct alignas(64) Tiles {
  // Packed right-hand sides of the GEMMs: K' and V', then V (forward) or K (backward), then Q or dO.
  float keys_t[kMaxHeadDim * kKeys], values_t[kMaxHeadDim * kKeys], key_rows[kKeys * kMaxHeadDim];
  float query_rows[kQueries * kMaxHeadDim];
  float scores[kQueries * kScoreStride] = {}, grads[kQueries * kScoreStride] = {};
};

// C (+)= A B over the first `depth` rows of a block that was packed with `packed` rows.
void tile_gemm(Matrix a, Matrix c, i64 count, const float* block, i64 depth, i64 packed, i64 width,
               bool add) {
  for (i64 column = 0, step = depth == packed ? width : kPanel; column < width; column += step) {
    i64 row = -1;
    gemm(count, block + column * packed, depth, std::min(step, width - column), add, [&]() HA_LAMBDA {
      ++row;
      return std::pair<const float*, float*>(a[row], c[row] + column);
    });
  }
}

// C += S' B, where S is a tile of `depth` queries by `count` keys.
void tile_gemm_transposed(Tiles& tiles, const float* scores, Matrix b, Matrix c, i64 count, i64 depth,
                          i64 width) {
  pack(tiles.query_rows, depth, width, b.data, b.stride, 1);
  for (i64 m = 0; m < count; m += kRows) {
    Rows rows{{scores + m}, {}, std::min(kRows, count - m)};
    for (i64 r = 0; r < kRows; ++r) rows.c[r] = c[m + std::min(r, rows.count - 1)];
    gemm_rows<kScoreStride>(rows, tiles.query_rows, depth, width, true, 0, [](i64) {});
  }
}

HA_INLINE void scale_row(float* row, i64 width, float factor) {
  each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA { store(row + i, load(row + i, n) * factor, n); });
}

// Not inlined, so that forward and backward round the logits alike. Otherwise a huge logit that backward
// recomputes could exceed the maximum that forward saved for its row.
__attribute__((noinline)) void make_logits(float* scores, const float* bias, i64 count, float scale) {
  each_vector(0, count, [&](i64 i, i64 n) HA_LAMBDA {
    store(scores + i, load(scores + i) * scale + (bias ? load(bias + i, n) : Vec{}));
  });
}

// One head's inputs and results, from a window's corner on.
struct Head {
  Matrix q, k, v, bias, noise, out, stats;
};

// A key whose bias is kHidden or less has a weight of exactly zero beside one whose bias is above kSeen. Such
// a bias also absorbs the score when it is added.
constexpr float kHidden = -1e30f, kSeen = -1e29f;
// Each query has a limit, and a key whose bias is at most that is hidden from it. This one leaves it out.
constexpr float kLeftOut = INFINITY;

HA_INLINE bool are_hidden(const float* bias, i64 count, float limit) {
  return sum_over(count, [&](i64 i, i64 n) HA_LAMBDA {
           return first_lanes(load(bias + i, n) <= limit ? Vec{} : broadcast(1), n, 0);
         }) == 0;
}

HA_INLINE bool are_all(const float* values, i64 count, float value) {
  return sum_over(count, [&](i64 i, i64 n) HA_LAMBDA {
           return first_lanes(load(values + i, n) == value ? Vec{} : broadcast(1), n, 0);
         }) == 0;
}

bool are_finite(Matrix m, i64 rows, i64 width) {
  Vec total{};
  for (i64 row = 0; row < rows; ++row)
    each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA { total += load(m[row] + i, n); });
  return std::isfinite(sum(total));
}

// A hidden key that is not finite still spoils torch's result, and so ours.
bool may_hide_keys(const Window& p, const Head& head) {
  return head.bias.data && are_finite(head.k, p.keys, p.head_dim) && are_finite(head.v, p.keys, p.head_dim);
}

float limit_of(const Window& p, const Head& head, i64 row) {
  if (!head.bias.data || p.causal) return -INFINITY;
  constexpr i64 kStep = 64;
  for (i64 first = 0; first < p.keys; first += kStep)
    if (!are_hidden(head.bias[row] + first, std::min(kStep, p.keys - first), kSeen)) return kHidden;
  return -INFINITY;
}

// A mask that hides every key with one finite number, as from padding, gives them all the same weight.
bool weighs_keys_alike(const Window& p, const Head& head, i64 row) {
  const float* bias = head.bias[row];
  return !p.causal && !head.noise.data && bias[0] <= kHidden && bias[0] != -INFINITY &&
         are_all(bias, p.keys, bias[0]) && are_finite(head.q.from(row), 1, p.head_dim);
}

// How many of a tile's `keys` remain without the last ones, which the bias hides from all its queries.
HA_INLINE i64 unmasked_keys(Matrix bias, const float* limits, i64 height, i64 keys) {
  i64 needed = 0;
  for (i64 row = height - 1; row >= 0 && needed < keys; row = bias.stride ? row - 1 : -1)
    if (limits[row] != kLeftOut && !are_hidden(bias[row] + needed, keys - needed, limits[row])) {
      i64 last = keys;
      while (bias[row][last - 1] <= limits[row]) --last;
      needed = last;
    }
  return needed;
}

// Calls body(first query, queries, keys) for each tile that meets the `count` keys from `first` on. Only the
// inner rows of a tile can be left out. Among the first keys, every other query is in a tile.
template <class Body>
HA_INLINE void each_tile(const Window& p, const Head& head, const float* limits, bool may_hide, i64 first,
                         i64 count, Body body) {
  i64 top = p.causal ? std::max<i64>(0, p.left + first - p.top) : 0;
  while (top < p.queries) {
    if (limits[top] == kLeftOut) {
      ++top;
      continue;
    }
    i64 height = std::min(kQueries, p.queries - top);
    while (limits[top + height - 1] == kLeftOut) --height;
    i64 keys = p.visible(top + height - 1, first, count);
    if (may_hide) keys = unmasked_keys(head.bias.from(top, first), limits + top, height, keys);
    if (keys || !first) body(top, height, std::max<i64>(keys, 1));
    top += height;
  }
}

// A row that may attend to nothing gives zeros, as in torch.
HA_INLINE float shift_for(float row_max) { return row_max == -INFINITY ? 0 : row_max; }
HA_INLINE float inverse_of(float total) { return total == 0 ? 0 : 1 / total; }

Head head_of(const Problem& all, const Window& p, const Origin& at, i64 b, i64 h) {
  return {all.q.at(at.batch, h).from(at.query),           all.k.at(at.batch, h / all.group).from(at.key),
          all.v.at(at.batch, h / all.group).from(at.key), all.bias.at(b, h).from(p.top, p.left),
          all.noise.at(b, h).from(p.top, p.left),         all.out.at(at.batch, h).from(at.query),
          all.stats.at(at.batch, h).from(at.query)};
}

// For the queries that were left out because they weigh all keys alike.
void give_mean_of_values(const Window& p, const Head& head, const float* limits) {
  const float* mean = nullptr;
  for (i64 row = 0; row < p.queries; ++row) {
    if (limits[row] != kLeftOut) continue;
    float* out = head.out[row];
    if (mean) {
      std::copy_n(mean, p.head_dim, out);
    } else {
      each_vector(0, p.head_dim, [&](i64 i, i64 n) HA_LAMBDA {
        Vec total{};
        for (i64 key = 0; key < p.keys; ++key) total += load(head.v[key] + i, n);
        store(out + i, total / float(p.keys), n);
      });
      mean = out;
    }
    head.stats[row][0] = head.bias[row][0];
    head.stats[row][1] = p.keys;
  }
}

void forward(Tiles& tiles, const Problem& all, i64 b, i64 h, float scale, float* limits) {
  const Window p = window_of(all, b);
  const Head head = head_of(all, p, origin_of(all, b), b, h);
  const Matrix q = head.q, k = head.k, v = head.v, out = head.out;
  const Matrix bias = head.bias, noise = head.noise, stats = head.stats;
  const Matrix scores{tiles.scores, kScoreStride};
  const bool may_hide = may_hide_keys(p, head);
  for (i64 row = 0; row < p.queries; ++row) {
    limits[row] = may_hide && weighs_keys_alike(p, head, row) ? kLeftOut : limit_of(p, head, row);
    stats[row][0] = -INFINITY;
    stats[row][1] = 0;
  }
  for (i64 first = 0; first < p.keys; first += kKeys) {
    const i64 count = std::min(kKeys, p.keys - first);
    pack(tiles.keys_t, p.head_dim, count, k[first], 1, k.stride);
    pack(tiles.key_rows, count, p.head_dim, v[first], v.stride, 1);
    each_tile(p, head, limits, may_hide, first, count, [&](i64 top, i64 height, i64 keys) HA_LAMBDA {
      const i64 padded = ceil_div(keys, kPanel) * kPanel;
      tile_gemm(q.from(top), scores, height, tiles.keys_t, p.head_dim, p.head_dim, padded, false);
      for (i64 row = top; row < top + height; ++row) {
        float *s = scores[row - top], &row_max = stats[row][0], &total = stats[row][1];
        if (limits[row] == kLeftOut) {
          std::fill_n(s, keys, 0.0f);
          continue;
        }
        const i64 seen = p.visible(row, first, keys);
        make_logits(s, bias.data ? bias[row] + first : nullptr, seen, scale);
        const float old_max = std::exchange(row_max, std::max(row_max, maximum(s, seen)));
        const float shift = shift_for(row_max);
        const float* factors = noise.data ? noise[row] + first : nullptr;
        const float added = sum_over(seen, [&](i64 i, i64 n) HA_LAMBDA {
          const Vec weight = first_lanes(exp(load(s + i) - shift), n, 0);
          store(s + i, factors ? weight * load(factors + i, n) : weight);
          return weight;
        });
        for (i64 i = ceil_div(seen, kLanes) * kLanes; i < keys; i += kLanes) store(s + i, Vec{});
        // Online softmax: a larger maximum rescales what the earlier tiles have summed.
        if (first && old_max != row_max) {
          const float rescale = exp(broadcast(old_max - shift))[0];
          scale_row(out[row], p.head_dim, rescale);
          total *= rescale;
        }
        total += added;
      }
      tile_gemm(scores, out.from(top), height, tiles.key_rows, keys, count, p.head_dim, first > 0);
    });
  }
  for (i64 row = 0; row < p.queries; ++row)
    if (limits[row] != kLeftOut) scale_row(out[row], p.head_dim, inverse_of(stats[row][1]));
  give_mean_of_values(p, head, limits);
}

void backward(Tiles& tiles, const Problem& all, i64 b, i64 h, float scale, float* limits) {
  const Window p = window_of(all, b);
  const Origin at = origin_of(all, b);
  const Head head = head_of(all, p, at, b, h);
  const Matrix q = head.q, k = head.k, v = head.v, out = head.out;
  const Matrix bias = head.bias, noise = head.noise, stats = head.stats;
  const Matrix grad = all.grad.at(at.batch, h).from(at.query), dq = all.dq.at(at.batch, h).from(at.query);
  const Matrix dk = all.dk.at(at.batch, h).from(at.key), dv = all.dv.at(at.batch, h).from(at.key);
  const Matrix scores{tiles.scores, kScoreStride}, grads{tiles.grads, kScoreStride};
  // Queries without a gradient add nothing to any other.
  for (i64 row = 0; row < p.queries; ++row) {
    limits[row] = are_all(grad[row], p.head_dim, 0) ? kLeftOut : limit_of(p, head, row);
    if (limits[row] == kLeftOut) clear(dq, row, row + 1, p.head_dim);
  }
  if (are_all(limits, p.queries, kLeftOut)) {
    clear(dk, 0, p.keys, p.head_dim);
    clear(dv, 0, p.keys, p.head_dim);
    return;
  }
  const bool may_hide = may_hide_keys(p, head);
  for (i64 first = 0; first < p.keys; first += kKeys) {
    const i64 count = std::min(kKeys, p.keys - first);
    pack(tiles.keys_t, p.head_dim, count, k[first], 1, k.stride);
    pack(tiles.values_t, p.head_dim, count, v[first], 1, v.stride);
    pack(tiles.key_rows, count, p.head_dim, k[first], k.stride, 1);
    clear(dk, first, first + count, p.head_dim);
    clear(dv, first, first + count, p.head_dim);
    each_tile(p, head, limits, may_hide, first, count, [&](i64 top, i64 height, i64 keys) HA_LAMBDA {
      const i64 padded = ceil_div(keys, kPanel) * kPanel;
      tile_gemm(q.from(top), scores, height, tiles.keys_t, p.head_dim, p.head_dim, padded, false);
      tile_gemm(grad.from(top), grads, height, tiles.values_t, p.head_dim, p.head_dim, padded, false);
      for (i64 row = top; row < top + height; ++row) {
        float *s = scores[row - top], *ds = grads[row - top];
        const i64 seen = limits[row] == kLeftOut ? 0 : p.visible(row, first, keys);
        make_logits(s, bias.data ? bias[row] + first : nullptr, seen, scale);
        const float shift = shift_for(stats[row][0]), inverse = inverse_of(stats[row][1]);
        const float mean = sum_over(p.head_dim, [&](i64 i, i64 n) HA_LAMBDA {
          return load(grad[row] + i, n) * load(out[row] + i, n);
        });
        const float* factors = noise.data ? noise[row] + first : nullptr;
        each_vector(0, seen, [&](i64 i, i64 n) HA_LAMBDA {
          const Vec weight = exp(load(s + i) - shift) * inverse;
          const Vec factor = factors ? load(factors + i, n) : broadcast(1);
          store(s + i, first_lanes(weight * factor, n, 0));
          store(ds + i, first_lanes(weight * (load(ds + i) * factor - mean) * scale, n, 0));
        });
        for (i64 i = ceil_div(seen, kLanes) * kLanes; i < keys; i += kLanes) {
          store(s + i, Vec{});
          store(ds + i, Vec{});
        }
      }
      tile_gemm(grads, dq.from(top), height, tiles.key_rows, keys, count, p.head_dim, first > 0);
      tile_gemm_transposed(tiles, tiles.scores, grad.from(top), dv.from(first), keys, height, p.head_dim);
      tile_gemm_transposed(tiles, tiles.grads, q.from(top), dk.from(first), keys, height, p.head_dim);
    });
  }
}

}  // namespace

HA_KERNEL(ha_attention, const Problem* problem, double scale, i64 is_backward) {
  const Problem p = *problem;
  if (p.head_dim > kMaxHeadDim) return kUnsupported;
  Scratch<float> limits((p.spans ? 1 : p.batch) * p.heads * p.queries);
  if (!limits) return kNoMemory;
  return parallel_gemms<Tiles>(p.batch * p.heads, [&](Tiles& tiles, i64 task) {
    const i64 b = task / p.heads, h = task % p.heads;
    const Origin at = origin_of(p, b);
    float* own_limits = limits + (at.batch * p.heads + h) * p.queries + at.query;
    (is_backward ? backward : forward)(tiles, p, b, h, scale, own_limits);
  });
}

}  // namespace ha
