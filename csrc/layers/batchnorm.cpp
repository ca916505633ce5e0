// The four steps of BatchNorm in training. Values are [outer, channels, inner]; channels_last has inner = 1.
// `stats` is [4, channels]: the unbiased variance, the mean, 1 / sqrt(variance + eps) and the count.
//
// Sums are taken in float32 over tiles that depend on the shape alone, and joined in float64.
#include "core/scratch.h"

namespace ha {
namespace {

// Filled by `tiling` in hyperacc/ops/layers/syncbn/cpu.py.
struct Shape {
  i64 outer, channels, inner, tile_outer, tile_inner;

  i64 pieces() const { return (inner + tile_inner - 1) / tile_inner; }
  i64 tiles() const { return (outer + tile_outer - 1) / tile_outer * pieces(); }
};

struct Tile {
  i64 first, last, begin, end;  // along outer, and along inner

  Tile(const Shape& s, i64 index)
      : first(index / s.pieces() * s.tile_outer),
        last(std::min(s.outer, first + s.tile_outer)),
        begin(index % s.pieces() * s.tile_inner),
        end(std::min(s.inner, begin + s.tile_inner)) {}
};

// With d = x - centre, sums w and w d into `partial`, which is [tiles, 3, channels] with the centre last.
// In backward, w is the gradient and the centre is the mean. For the moments, w is d and the centre is the
// average of four of the tile's values, which avoids catastrophic cancellation in the variance.
template <bool kMoments, class T>
Status sum_rows(const T* grad, const T* x, const float* mean, float* partial, const Shape s) {
  return parallel_for(s.tiles(), row_grain(s.tile_outer * s.channels), [=](i64 begin, i64 end) {
    const i64 width = s.channels;
    for (i64 index = begin; index < end; ++index) {
      const Tile tile(s, index);
      float *sums = partial + index * 3 * width, *products = sums + width, *centres = products + width;
      std::fill_n(sums, 2 * width, 0.0f);
      each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA {
        const auto row = [&](i64 r) HA_LAMBDA {
          return load(x + std::min(tile.first + r, tile.last - 1) * width + c, n);
        };
        store(centres + c, kMoments ? ((row(0) + row(1)) + (row(2) + row(3))) * 0.25f : load(mean + c, n), n);
      });
      // Rows are added in pairs, one from each half, as the prefetcher follows only one stream in a page.
      const i64 half = (tile.last - tile.first) / 2;
      const auto add = [&](i64 row, i64 rows) HA_LAMBDA {
        each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA {
          Vec total{}, product{};
          for (i64 r = 0; r < rows; ++r) {
            const i64 at = (row + r * half) * width + c;
            const Vec d = load(x + at, n) - load(centres + c, n), w = kMoments ? d : load(grad + at, n);
            total += w;
            product += w * d;
          }
          store(sums + c, load(sums + c, n) + total, n);
          store(products + c, load(products + c, n) + product, n);
        });
      };
      for (i64 row = tile.first; row < tile.first + half; ++row) add(row, 2);
      if (tile.first + 2 * half < tile.last) add(tile.last - 1, 1);
    }
  });
}

// The same as sum_rows, where inner > 1.
template <bool kMoments, class T>
Status sum_planes(const T* grad, const T* x, const float* mean, float* partial, const Shape s) {
  Vec lanes;
  for (i64 i = 0; i < kLanes; ++i) lanes[i] = i;
  return parallel_for(
      s.tiles() * s.channels, row_grain(s.tile_outer * s.tile_inner), [=](i64 begin, i64 end) {
        for (i64 index = begin; index < end; ++index) {
          const Tile tile(s, index / s.channels);
          const i64 c = index % s.channels;
          const auto value = [&](i64 i) HA_LAMBDA {
            return load(
                x + (tile.first * s.channels + c) * s.inner + tile.begin + (tile.end - tile.begin) * i / 4,
                1)[0];
          };
          const float centre = kMoments ? ((value(0) + value(1)) + (value(2) + value(3))) * 0.25f : mean[c];
          Vec totals[2] = {}, products[2] = {};
          for (i64 o = tile.first; o < tile.last; ++o) {
            const i64 plane = (o * s.channels + c) * s.inner;
            each_vector(plane + tile.begin, plane + tile.end, [&](i64 at, i64 n) HA_LAMBDA {
              Vec d = load(x + at, n) - centre;
              if (n < kLanes) d = lanes < float(n) ? d : Vec{};
              const Vec w = kMoments ? d : load(grad + at, n);
              // Two accumulators take turns, to hide the latency of the additions.
              totals[0] = std::exchange(totals[1], totals[0] + w);
              products[0] = std::exchange(products[1], products[0] + w * d);
            });
          }
          float* to = partial + index / s.channels * 3 * s.channels + c;
          to[0] = sum(totals[0] + totals[1]);
          to[s.channels] = sum(products[0] + products[1]);
          to[2 * s.channels] = centre;
        }
      });
}

// Calls finish(channel, sum, product) with the sums over all tiles, taken around the first tile's centre.
template <bool kMoments, class Finish>
Status reduce(const void* grad, const void* x, const float* mean, float* partial, const Shape s, i64 dtype,
              Finish finish) {
  const Status status = with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return (s.inner == 1 ? sum_rows<kMoments, T> : sum_planes<kMoments, T>)(static_cast<const T*>(grad),
                                                                            static_cast<const T*>(x), mean,
                                                                            partial, s);
  });
  if (status != kOk) return status;
  constexpr i64 kGroup = 64;
  const i64 width = s.channels, tiles = s.tiles();
  return parallel_for((width + kGroup - 1) / kGroup, row_grain(kGroup * tiles), [&](i64 begin, i64 end) {
    for (i64 first = begin * kGroup; first < end * kGroup; first += kGroup) {
      const i64 size = std::min(kGroup, width - first);
      double sums[kGroup] = {}, products[kGroup] = {};
      for (i64 index = 0; index < tiles; ++index) {
        const Tile tile(s, index);
        const double count = (tile.last - tile.first) * (tile.end - tile.begin);
        const float* from = partial + index * 3 * width + first;
        for (i64 c = 0; c < size; ++c) {
          const double shift = kMoments ? double(from[2 * width + c]) - partial[2 * width + first + c] : 0;
          sums[c] += from[c] + count * shift;
          products[c] += from[width + c] + (kMoments ? shift * (2.0 * from[c] + count * shift) : 0);
        }
      }
      for (i64 c = 0; c < size; ++c) finish(first + c, sums[c], products[c]);
    }
  });
}

// Stores body(value, channel) at each position. `value` reads an array like `out`, and `channel` one of
// [channels].
template <class Body>
Status map_channels(void* out, const Shape s, i64 dtype, Body body) {
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto put = [=](i64 at, i64 n, auto channel) HA_LAMBDA {
      const auto value = [&](const void* from)
                             HA_LAMBDA { return load(static_cast<const T*>(from) + at, n); };
      store(static_cast<T*>(out) + at, body(value, channel), n);
    };
    if (s.inner > 1)
      return parallel_spans(s.outer * s.channels, s.inner, [=](i64 plane, i64 begin, i64 end) {
        const i64 c = plane % s.channels;
        each_vector(plane * s.inner + begin, plane * s.inner + end, [&](i64 at, i64 n) HA_LAMBDA {
          put(at, n, [&](const float* from) HA_LAMBDA { return broadcast(from[c]); });
        });
      });
    return parallel_for(s.outer, row_grain(s.channels), [=](i64 begin, i64 end) {
      const auto own = put;  // a copy that no store can alias, so that its pointers stay in registers
      const i64 width = s.channels;
      // The last rows go first: the sums have just read them, so they are still in cache.
      for (const i64 step = 4 * row_grain(width); end > begin; end -= step)
        for (i64 row = std::max(begin, end - step); row < end; ++row)
          each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA {
            own(row * width + c, n, [&](const float* from) HA_LAMBDA { return load(from + c, n); });
          });
    });
  });
}

// Copies one value for each channel to float32. A null array stands for `otherwise`.
Status read_channels(const void* from, float otherwise, float* to, i64 width, i64 dtype) {
  return with_dtype(dtype, [&](auto type) {
    each_vector(0, width, [&](i64 c, i64 n) HA_LAMBDA {
      store(to + c, from ? load(static_cast<const decltype(type)*>(from) + c, n) : broadcast(otherwise), n);
    });
    return kOk;
  });
}

// Copies one float32 value for each channel to `dtype`. It skips a null array.
void write_channels(const float* from, void* to, i64 width, i64 dtype) {
  with_dtype(dtype, [&](auto type) {
    each_vector(0, to ? width : 0, [&](i64 c, i64 n) HA_LAMBDA {
      store(static_cast<decltype(type)*>(to) + c, load(from + c, n), n);
    });
    return kOk;
  });
}

bool all_finite(const float* values, i64 count) {
  return std::all_of(values, values + count, [](float value) { return std::isfinite(value); });
}

}  // namespace

HA_KERNEL(ha_batch_norm_moments, const void* x, float* partial, float* stats, double eps, const Shape* s,
          i64 dtype) {
  const i64 width = s->channels;
  const double count = s->outer * s->inner;
  return reduce<true>(x, x, nullptr, partial, *s, dtype, [&](i64 c, double total, double squares) {
    const double squared_deviations = std::max(squares - total * total / count, 0.0);
    stats[c] = squared_deviations / std::max(count - 1, 1.0);
    stats[width + c] = partial[2 * width + c] + total / count;
    stats[2 * width + c] = 1 / std::sqrt(squared_deviations / count + eps);
    stats[3 * width + c] = count;
  });
}

HA_KERNEL(ha_batch_norm_normalize, const void* x, const float* stats, const float* weight, const float* bias,
          void* y, const Shape* s, i64 dtype) {
  const float *mean = stats + s->channels, *rstd = mean + s->channels;
  return map_channels(y, *s, dtype, [=](auto value, auto channel) HA_LAMBDA {
    return (value(x) - channel(mean)) * (channel(rstd) * channel(weight)) + channel(bias);
  });
}

// `sums` is [2, channels]: of the gradient, and of its product with x - mean.
HA_KERNEL(ha_batch_norm_sums, const void* grad, const void* x, const float* stats, float* partial,
          float* sums, const Shape* s, i64 dtype) {
  return reduce<false>(grad, x, stats + s->channels, partial, *s, dtype,
                       [&](i64 c, double total, double product) {
                         sums[c] = total;
                         sums[s->channels + c] = product;
                       });
}

// dx = (grad - mean(grad) - (x - mean) rstd^2 mean(grad (x - mean))) rstd weight. `scratch` is [3, channels].
HA_KERNEL(ha_batch_norm_input_grad, const void* grad, const void* x, const float* stats, const float* weight,
          const float* sums, float* scratch, void* dx, const Shape* s, i64 dtype) {
  const i64 width = s->channels;
  const float *mean = stats + width, *rstd = mean + width, *count = rstd + width;
  float *offset = scratch, *slope = offset + width, *scale = slope + width;
  for (i64 c = 0; c < width; ++c) {
    offset[c] = sums[c] / count[c];
    slope[c] = sums[width + c] / count[c] * rstd[c] * rstd[c];
    scale[c] = rstd[c] * weight[c];
  }
  return map_channels(dx, *s, dtype, [=](auto value, auto channel) HA_LAMBDA {
    return (value(grad) - channel(offset) - (value(x) - channel(mean)) * channel(slope)) * channel(scale);
  });
}

// The next two are torch's whole operators, for one rank. Their arrays of one value for each channel have
// `stats_dtype`, and those that torch may omit may be null. They set `*done` to 1, unless a sum is not
// finite. Then they write nothing, and the caller runs torch's kernel.

HA_KERNEL(ha_batch_norm_forward, const void* x, const void* weight, const void* bias, void* running_mean,
          void* running_var, void* y, void* mean, void* rstd, i64* done, double momentum, double eps,
          const Shape* s, i64 dtype, i64 stats_dtype) {
  const i64 width = s->channels;
  const Scratch<float> stats((7 + 3 * s->tiles()) * width);
  if (!stats) return kNoMemory;
  float *scale = stats + 4 * width, *shift = scale + width, *running = shift + width,
        *partial = running + width;
  if (const Status status = read_channels(weight, 1, scale, width, stats_dtype)) return status;
  read_channels(bias, 0, shift, width, stats_dtype);
  if (const Status status = ha_batch_norm_moments(x, partial, stats, eps, s, dtype)) return status;
  if (!all_finite(stats, 3 * width)) return kOk;
  const auto update = [&](void* statistic, const float* latest) {
    read_channels(statistic, 0, running, width, stats_dtype);
    for (i64 c = 0; c < width; ++c) running[c] = momentum * latest[c] + (1 - momentum) * running[c];
    write_channels(running, statistic, width, stats_dtype);
  };
  update(running_var, stats);
  update(running_mean, stats + width);
  write_channels(stats + width, mean, width, stats_dtype);
  write_channels(stats + 2 * width, rstd, width, stats_dtype);
  *done = 1;
  return ha_batch_norm_normalize(x, stats, scale, shift, y, s, dtype);
}

HA_KERNEL(ha_batch_norm_backward, const void* grad, const void* x, const void* weight, const void* mean,
          const void* rstd, void* dx, void* dweight, void* dbias, i64* done, const Shape* s, i64 dtype,
          i64 stats_dtype) {
  const i64 width = s->channels;
  const Scratch<float> stats((10 + 3 * s->tiles()) * width);
  if (!stats) return kNoMemory;
  float *scale = stats + 4 * width, *sums = scale + width, *scratch = sums + 2 * width,
        *partial = scratch + 3 * width;
  if (const Status status = read_channels(weight, 1, scale, width, stats_dtype)) return status;
  read_channels(mean, 0, stats + width, width, stats_dtype);
  read_channels(rstd, 0, stats + 2 * width, width, stats_dtype);
  std::fill_n(stats + 3 * width, width, float(s->outer * s->inner));
  if (const Status status = ha_batch_norm_sums(grad, x, stats, partial, sums, s, dtype)) return status;
  if (!all_finite(sums, 2 * width)) return kOk;
  for (i64 c = 0; c < width; ++c) scratch[c] = sums[width + c] * stats[2 * width + c];
  write_channels(scratch, dweight, width, stats_dtype);
  write_channels(sums, dbias, width, stats_dtype);
  *done = 1;
  return dx ? ha_batch_norm_input_grad(grad, x, stats, scale, sums, scratch, dx, s, dtype) : kOk;
}

}  // namespace ha
