// The reductions of dynamic scatter, in float32. `voxel` holds each point's row in the result, or -1.
// Each thread owns a range of voxels and goes through the points in order, so sums never depend on the
// threads.
#include "core/common.h"
#include "core/scratch.h"

namespace ha {
namespace {

enum Mode : i64 { kSum = 0, kMean = 1, kMax = 2 };

bool in_range(const int32_t* voxel, i64 points, i64 voxels) {
  return std::all_of(voxel, voxel + points, [&](i64 v) { return v < voxels; });
}

// Calls body(point, row) for the points of rows [first, last). Before that it calls fetch(point, row) for a
// later point, to prefetch it.
template <class Fetch, class Body>
HA_INLINE void each_point(const int32_t* voxel, i64 points, i64 first, i64 last, Fetch fetch, Body body) {
  constexpr i64 kBlock = 1024, kAhead = 6;
  i64 own[kBlock];
  for (i64 begin = 0; begin < points; begin += kBlock) {
    i64 found = 0;
    for (i64 i = begin; i < std::min(points, begin + kBlock); ++i) {
      own[found] = i;
      found += (voxel[i] >= first) & (voxel[i] < last);
    }
    for (i64 k = 0; k < found; ++k) {
      if (k + kAhead < found) fetch(own[k + kAhead], voxel[own[k + kAhead]]);
      body(own[k], voxel[own[k]]);
    }
  }
}

template <class Body>
Status each_range(i64 voxels, i64 work, i64 threads, Body body) {
  const i64 parts = work > kGrain ? std::max<i64>(threads, 1) : 1;
  return parallel_for(parts, 1,
                      [&](i64 begin, i64 end) { body(voxels * begin / parts, voxels * end / parts); });
}

}  // namespace

HA_KERNEL(ha_scatter_forward, const float* feats, const int32_t* voxel, const int32_t* counts, float* out,
          i64 points, i64 channels, i64 voxels, i64 mode, i64 threads) {
  if (!in_range(voxel, points, voxels)) return kBadIndex;
  return each_range(voxels, points * channels, threads, [&](i64 first, i64 last) {
    std::fill(out + first * channels, out + last * channels, mode == kMax ? -INFINITY : 0.0f);
    const auto fetch = [&](i64 point, i64 row) HA_LAMBDA {
      prefetch(feats + point * channels, channels);
      prefetch(out + row * channels, channels);
    };
    each_point(voxel, points, first, last, fetch, [&](i64 point, i64 row) HA_LAMBDA {
      const float* __restrict from = feats + point * channels;
      float* __restrict to = out + row * channels;
      if (mode == kMax)
        for (i64 c = 0; c < channels; ++c) to[c] = (from[c] > to[c]) | (from[c] != from[c]) ? from[c] : to[c];
      else
        for (i64 c = 0; c < channels; ++c) to[c] += from[c];
    });
    for (i64 row = first; mode == kMean && row < last; ++row)
      for (i64 c = 0; c < channels; ++c) out[row * channels + c] /= counts[row];
  });
}

// For kMax, `top` is forward's result. The first point that holds a maximum takes the gradient, which is then
// cleared in `grad`.
HA_KERNEL(ha_scatter_backward, const float* feats, const int32_t* voxel, const int32_t* counts,
          const float* top, float* grad, float* result, i64 points, i64 channels, i64 voxels, i64 mode,
          i64 threads) {
  if (!in_range(voxel, points, voxels)) return kBadIndex;
  const Status status = parallel_for(points, row_grain(channels), [&](i64 begin, i64 end) {
    for (i64 point = begin; point < end; ++point) {
      const i64 row = voxel[point];
      if (row < 0) std::fill_n(result + point * channels, channels, 0.0f);
      if (row < 0 || mode == kMax) continue;
      if (point + 8 < end && voxel[point + 8] >= 0) prefetch(grad + voxel[point + 8] * channels, channels);
      const float count = mode == kMean ? counts[row] : 1;
      for (i64 c = 0; c < channels; ++c) result[point * channels + c] = grad[row * channels + c] / count;
    }
  });
  if (status || mode != kMax) return status;
  return each_range(voxels, points * channels, threads, [&](i64 first, i64 last) {
    const auto fetch = [&](i64 point, i64 row) HA_LAMBDA {
      prefetch(feats + point * channels, channels);
      prefetch(result + point * channels, channels);
      prefetch(top + row * channels, channels);
      prefetch(grad + row * channels, channels);
    };
    each_point(voxel, points, first, last, fetch, [&](i64 point, i64 row) HA_LAMBDA {
      each_vector(0, channels, [&](i64 c, i64 n) HA_LAMBDA {
        const Vec value = load(feats + point * channels + c, n), left = load(grad + row * channels + c, n);
        const Ints holds = (value == load(top + row * channels + c, n)) | (value != value);
        store(result + point * channels + c, holds ? left : Vec{}, n);
        store(grad + row * channels + c, holds ? Vec{} : left, n);
      });
    });
  });
}

}  // namespace ha
