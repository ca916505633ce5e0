// y = activation(norm(x) + residual), and a squeeze-and-excite scale, for float32 images in channels_last.
//
// Values are [segments, pixels, channels]. A norm takes its statistics over the pixels of one segment and a
// group of channels. So BatchNorm has one segment and one channel in a group, and GroupNorm has a segment for
// each image. `stats` holds the mean and 1 / sqrt(variance + eps), each [segments, groups], and then the
// weight and the bias as forward saw them.
//
// Sums are taken in float32 over tiles that depend on the shape alone, and joined in float64.
#include <numeric>

#include "core/scratch.h"
#include "layers/activations.h"

namespace ha {
namespace {

// Filled by `shape_of` in hyperacc/ops/layers/norm_act/kernels.py. A row holds as many pixels as make it wide
// enough for whole vectors, so `width` is a multiple of `channels`. `rows` counts those of one segment.
struct Shape {
  i64 segments, rows, width, channels, group, tile_rows;

  i64 groups() const { return channels / group; }
  i64 group_values() const { return rows * width / groups(); }
  i64 tiles() const { return (rows + tile_rows - 1) / tile_rows; }
};

template <class Float>
struct Stats {
  Float *mean, *rstd, *weight, *bias;

  Stats(Float* stats, const Shape& s)
      : mean(stats),
        rstd(mean + s.segments * s.groups()),
        weight(rstd + s.segments * s.groups()),
        bias(weight + s.channels) {}
};

// Rows [first, last) of all segments together.
struct Tile {
  i64 index, segment, first, last;
};

// Calls body(tile) in parallel. With `backwards`, each thread starts with the tiles that the pass before has
// left in its cache.
template <class Body>
Status each_tile(const Shape s, bool backwards, Body body) {
  return parallel_for(s.segments * s.tiles(), row_grain(s.tile_rows * s.width), [=](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      const i64 index = backwards ? begin + end - 1 - i : i, segment = index / s.tiles();
      const i64 first = index % s.tiles() * s.tile_rows, last = std::min(s.rows, first + s.tile_rows);
      body(Tile{index, segment, segment * s.rows + first, segment * s.rows + last});
    }
  });
}

// Calls body(offset, column, count, vector) for each vector of the tile. `vector` numbers those of all rows.
template <class Body>
HA_INLINE void each_value(const Tile tile, const i64 width, const Body body) {
  i64 vector = tile.first * ((width + kLanes - 1) / kLanes);
  for (i64 row = tile.first; row < tile.last; ++row)
    each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA { body(row * width + c, c, n, vector++); });
}

HA_INLINE void add_to(float* total, Vec v, i64 count) { store(total, load(total, count) + v, count); }

// A few numbers for each segment and column, laid out as [segments, kFields, width].
template <i64 kFields>
class Table {
 public:
  // describe(segment, channel, group, fields) gives one channel's numbers. Groups count across segments.
  template <class Describe>
  Table(const Shape& s, Describe describe) : values_(s.segments * kFields * s.width), width_(s.width) {
    for (i64 segment = 0, group = 0; values_ && segment < s.segments; ++segment) {
      float* to = values_ + segment * kFields * s.width;
      for (i64 c = 0; c < s.channels; ++group)
        for (const i64 end = c + s.group; c < end; ++c) {
          float fields[kFields];
          describe(segment, c, group, fields);
          for (i64 f = 0; f < kFields; ++f)
            for (i64 column = c; column < s.width; column += s.channels) to[f * s.width + column] = fields[f];
        }
    }
  }
  explicit operator bool() const { return values_; }
  const float* of(const Tile& tile, i64 field) const {
    return values_ + (tile.segment * kFields + field) * width_;
  }

 private:
  Scratch<float> values_;
  i64 width_;
};

// The mean, the scale and the bias of (x - mean) scale + bias.
Table<3> affine_table(const Shape& s, const Stats<const float> stats) {
  return Table<3>(s, [&](i64, i64 c, i64 group, float* fields) {
    fields[0] = stats.mean[group];
    fields[1] = stats.rstd[group] * stats.weight[c];
    fields[2] = stats.bias[c];
  });
}

// `partial` is [tiles, kFields, width]. Adds up term(fields, count) into `totals`, [2, segments, channels].
template <i64 kFields, class Term>
void join_tiles(const float* partial, double* totals, const Shape& s, Term term) {
  for (i64 index = 0; index < s.segments * s.tiles(); ++index) {
    const double count = std::min(s.tile_rows, s.rows - index % s.tiles() * s.tile_rows);
    double *first = totals + index / s.tiles() * s.channels, *second = first + s.segments * s.channels;
    for (i64 column = 0; column < s.width; column += s.channels)
      for (i64 c = 0; c < s.channels; ++c) {
        const auto [a, b] = term(partial + index * kFields * s.width + column + c, count);
        first[c] += a;
        second[c] += b;
      }
  }
}

bool all_finite(const double* values, i64 count) {
  return std::all_of(values, values + count, [](double value) { return std::isfinite(value); });
}

// Fills `totals` with the sums of x and of its squares. A tile sums them around the average of four of its
// rows, which avoids catastrophic cancellation in the variance.
Status sum_moments(const float* x, double* totals, const Shape s) {
  const i64 width = s.width;
  const Scratch<float> partial(s.segments * s.tiles() * 3 * width);
  if (!partial) return kNoMemory;
  const Status status = each_tile(s, false, [&](const Tile tile) {
    float *sums = partial + tile.index * 3 * width, *squares = sums + width, *centres = squares + width;
    each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA {
      const auto row = [&](i64 r) {
        return load(x + std::min(tile.first + r, tile.last - 1) * width + c, n);
      };
      store(centres + c, ((row(0) + row(1)) + (row(2) + row(3))) * 0.25f, n);
    });
    each_value(tile, width, [=](i64 at, i64 c, i64 n, i64) HA_LAMBDA {
      const Vec d = load(x + at, n) - load(centres + c, n);
      add_to(sums + c, d, n);
      add_to(squares + c, d * d, n);
    });
  });
  join_tiles<3>(partial, totals, s, [=](const float* fields, double count) {
    const double sum = fields[0], centre = fields[2 * width];
    return std::pair(sum + count * centre, fields[width] + centre * (2 * sum + count * centre));
  });
  return status;
}

// One bit for each lane.
HA_INLINE uint16_t to_bits(Ints lanes) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)lanes);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)lanes);
#else
  return (lanes[0] & 1) | (lanes[1] & 2) | (lanes[2] & 4) | (lanes[3] & 8);
#endif
}

HA_INLINE Vec zero_where(uint16_t bits, Vec v) {
  Ints lane_bits;
  for (i64 i = 0; i < kLanes; ++i) lane_bits[i] = 1 << i;
  return (lane_bits & int32_t(bits)) != 0 ? Vec{} : v;
}

}  // namespace

// Fills `stats`. It takes the running statistics where `momentum` is negative, and otherwise updates any that
// are given. It sets `*done` to 1, unless a sum is not finite. Then it changes nothing.
HA_KERNEL(ha_norm_statistics, const float* x, const float* weight, const float* bias, float* running_mean,
          float* running_var, float* statistics, i64* done, double momentum, double eps, const Shape* shape) {
  const Shape s = *shape;
  const Stats<float> stats(statistics, s);
  for (i64 c = 0; c < s.channels; ++c) {
    stats.weight[c] = weight ? weight[c] : 1;
    stats.bias[c] = bias ? bias[c] : 0;
  }
  if (momentum < 0) {
    std::copy_n(running_mean, s.channels, stats.mean);
    for (i64 c = 0; c < s.channels; ++c) stats.rstd[c] = 1 / std::sqrt(running_var[c] + eps);
    *done = 1;
    return kOk;
  }
  const i64 columns = s.segments * s.channels;
  const Scratch<double> totals(2 * columns);
  if (!totals) return kNoMemory;
  if (const Status status = sum_moments(x, totals, s)) return status;
  if (!all_finite(totals, 2 * columns)) return kOk;
  const double count = s.group_values();
  for (i64 group = 0; group < s.segments * s.groups(); ++group) {
    const double *sums = totals + group * s.group, *squares = sums + columns;
    const double mean = std::accumulate(sums, sums + s.group, 0.0) / count;
    const double variance =
        std::max(std::accumulate(squares, squares + s.group, 0.0) / count - mean * mean, 0.0);
    stats.mean[group] = mean;
    stats.rstd[group] = 1 / std::sqrt(variance + eps);
    if (!running_mean) continue;
    running_mean[group] = momentum * mean + (1 - momentum) * running_mean[group];
    running_var[group] = momentum * variance * count / (count - 1) + (1 - momentum) * running_var[group];
  }
  *done = 1;
  return kOk;
}

// With a residual, the activation is none or a clamp. A clamp then marks in `flat` where its slope is zero,
// in 16 bits for each vector, so that backward needs neither the residual nor the result.
HA_KERNEL(ha_norm_forward, const float* x, const float* residual, const float* stats, float* y,
          uint16_t* flat, i64 activation, double first, double second, const Shape* shape) {
  const Shape s = *shape;
  const Table<3> table = affine_table(s, {stats, s});
  if (!table) return kNoMemory;
  const auto write = [&](auto finish) {
    return each_tile(s, true, [&](const Tile tile) {
      const float *mean = table.of(tile, 0), *scale = table.of(tile, 1), *bias = table.of(tile, 2);
      each_value(tile, s.width, [=](i64 at, i64 c, i64 n, i64 vector) HA_LAMBDA {
        const Vec normed = (load(x + at, n) - load(mean + c, n)) * load(scale + c, n) + load(bias + c, n);
        store(y + at, finish(normed, at, n, vector), n);
      });
    });
  };
  if (!residual)
    return with_activation(activation, first, second, [&](auto f) {
      return write([=](Vec v, i64, i64, i64) HA_LAMBDA { return f.value(v); });
    });
  if (activation == kIdentity)
    return write([=](Vec v, i64 at, i64 n, i64) HA_LAMBDA { return v + load(residual + at, n); });
  if (activation != kClamp) return kUnsupported;
  const Clamp clamp{float(first), float(second)};
  return write([=](Vec v, i64 at, i64 n, i64 vector) HA_LAMBDA {
    v += load(residual + at, n);
    flat[vector] = to_bits(clamp.is_flat(v));
    return clamp.value(v);
  });
}

// With `flat`, it writes the gradient of the sum to `dsum`, and `activation` is not read. `weight` is the
// present one, or null, and so may `dx`, `dweight` and `dbias` be. `is_frozen` is for running statistics.
// It sets `*done` to 1, unless a sum is not finite. Then it has written only `dsum`.
HA_KERNEL(ha_norm_backward, const float* grad, const float* x, const float* statistics, const float* weight,
          const uint16_t* flat, float* dsum, float* dx, float* dweight, float* dbias, i64* done,
          i64 is_frozen, i64 activation, double first, double second, const Shape* shape) {
  const Shape s = *shape;
  const Stats<const float> stats(statistics, s);
  const i64 width = s.width, columns = s.segments * s.channels;
  const Table<3> table = affine_table(s, stats);
  const Scratch<float> partial(s.segments * s.tiles() * 2 * width);
  const Scratch<double> totals(2 * columns);
  if (!(table && partial && totals)) return kNoMemory;

  // With g as the gradient of the norm's result: the sums of g, and of g (x - mean).
  const auto add_up = [&](auto gradient) {
    return each_tile(s, true, [&](const Tile tile) {
      const float *mean = table.of(tile, 0), *scale = table.of(tile, 1), *bias = table.of(tile, 2);
      float *sums = partial + tile.index * 2 * width, *products = sums + width;
      each_value(tile, width, [=](i64 at, i64 c, i64 n, i64 vector) HA_LAMBDA {
        const Vec d = load(x + at, n) - load(mean + c, n);
        const Vec g = gradient(d * load(scale + c, n) + load(bias + c, n), load(grad + at, n), at, n, vector);
        add_to(sums + c, g, n);
        add_to(products + c, g * d, n);
      });
    });
  };
  const auto through_flat = [=](Vec, Vec g, i64 at, i64 n, i64 vector) HA_LAMBDA {
    store(dsum + at, g = zero_where(flat[vector], g), n);
    return g;
  };
  const Status status = flat ? add_up(through_flat) : with_activation(activation, first, second, [&](auto f) {
    return add_up([=](Vec v, Vec g, i64, i64, i64) HA_LAMBDA { return f.gradient(v, g); });
  });
  if (status != kOk) return status;
  join_tiles<2>(partial, totals, s,
                [=](const float* fields, double) { return std::pair(fields[0], fields[width]); });
  if (!all_finite(totals, 2 * columns)) return kOk;
  *done = 1;

  const double *sums = totals, *products = sums + columns;
  for (i64 c = 0, group = 0; c < s.channels; ++c, group += c % s.group == 0) {
    double of_weight = 0, of_bias = 0;
    for (i64 segment = 0; segment < s.segments; ++segment) {
      of_weight += products[segment * s.channels + c] * stats.rstd[segment * s.groups() + group];
      of_bias += sums[segment * s.channels + c];
    }
    if (dweight) dweight[c] = of_weight;
    if (dbias) dbias[c] = of_bias;
  }
  if (!dx) return kOk;

  // dx = rstd (w g - mean(w g) - (x - mean) rstd^2 mean(w g (x - mean))), with means over the group.
  double sum = 0, product = 0;
  const double share = is_frozen ? 0 : 1.0 / s.group_values();
  const Table<3> terms(s, [&, latest = i64(-1)](i64 segment, i64 c, i64 group, float* fields) mutable {
    if (std::exchange(latest, group) != group) {
      sum = product = 0;
      for (i64 i = c; i < c + s.group; ++i) {
        sum += (weight ? weight[i] : 1) * sums[segment * s.channels + i];
        product += (weight ? weight[i] : 1) * products[segment * s.channels + i];
      }
    }
    const double rstd = stats.rstd[group];
    fields[0] = rstd * (weight ? weight[c] : 1);
    fields[1] = rstd * sum * share;
    fields[2] = rstd * rstd * rstd * product * share;
  });
  if (!terms) return kNoMemory;
  const float* incoming = flat ? dsum : grad;
  return with_activation(flat ? kIdentity : activation, first, second, [&](auto f) {
    return each_tile(s, false, [&](const Tile tile) {
      const float *mean = table.of(tile, 0), *scale = table.of(tile, 1), *bias = table.of(tile, 2);
      const float *factor = terms.of(tile, 0), *offset = terms.of(tile, 1), *slope = terms.of(tile, 2);
      each_value(tile, width, [=](i64 at, i64 c, i64 n, i64) HA_LAMBDA {
        const Vec d = load(x + at, n) - load(mean + c, n);
        const Vec g = f.gradient(d * load(scale + c, n) + load(bias + c, n), load(incoming + at, n));
        store(dx + at, g * load(factor + c, n) - (d * load(slope + c, n) + load(offset + c, n)), n);
      });
    });
  });
}

// y = x scale, where `scale` is [segments, channels].
HA_KERNEL(ha_excite_forward, const float* x, const float* scale, float* y, const Shape* shape) {
  const Shape s = *shape;
  const Table<1> table(s, [&](i64 segment, i64 c, i64, float* to) { *to = scale[segment * s.channels + c]; });
  if (!table) return kNoMemory;
  return each_tile(s, false, [&](const Tile tile) {
    const float* factor = table.of(tile, 0);
    each_value(tile, s.width, [=](i64 at, i64 c, i64 n, i64) HA_LAMBDA {
      store(y + at, load(x + at, n) * load(factor + c, n), n);
    });
  });
}

HA_KERNEL(ha_excite_backward, const float* grad, const float* x, const float* scale, float* dx, float* dscale,
          const Shape* shape) {
  const Shape s = *shape;
  const Table<1> table(s, [&](i64 segment, i64 c, i64, float* to) { *to = scale[segment * s.channels + c]; });
  const Scratch<float> partial(s.segments * s.tiles() * s.width);
  const Scratch<double> totals(2 * s.segments * s.channels);
  if (!(table && partial && totals)) return kNoMemory;
  const Status status = each_tile(s, false, [&](const Tile tile) {
    const float* factor = table.of(tile, 0);
    float* products = partial + tile.index * s.width;
    each_value(tile, s.width, [=](i64 at, i64 c, i64 n, i64) HA_LAMBDA {
      const Vec g = load(grad + at, n);
      add_to(products + c, g * load(x + at, n), n);
      store(dx + at, g * load(factor + c, n), n);
    });
  });
  join_tiles<1>(partial, totals, s, [](const float* fields, double) { return std::pair(*fields, 0.0f); });
  std::copy_n(+totals, s.segments * s.channels, dscale);
  return status;
}

}  // namespace ha
