// Lists the Gaussians of each tile, nearest first, by a counting sort of Gaussians that are in depth order.
#include "perception/gaussian_splat.h"

namespace ha {

// `order` is cut into `runs` ranges, and `cursors` [runs, tiles] has a row for each. It is called twice.
// Without `ids`, it counts each run's entries in each tile. With `ids`, each cursor is the offset at which
// those entries are written.
HA_KERNEL(ha_gaussian_tiles, const float* splats, const i64* order, i64* cursors, int32_t* ids, i64 count,
          i64 runs, i64 width, i64 height) {
  const i64 across = tiles_in(width), down = tiles_in(height);
  return parallel_for(runs, 1, [&](i64 begin, i64 end) {
    for (i64 run = begin; run < end; ++run) {
      i64* own = cursors + run * across * down;
      for (i64 i = run * count / runs, last = (run + 1) * count / runs; i < last; ++i) {
        __builtin_prefetch(splats + kFields * order[std::min(i + 16, count - 1)]);
        const float* s = splats + kFields * order[i];
        if (!(s[kRadius] > 0)) continue;
        const i64 left = floor_within((s[kX] - s[kRadius]) / kTile, across);
        const i64 right = floor_within((s[kX] + s[kRadius] + (kTile - 1)) / kTile, across);
        const i64 bottom = floor_within((s[kY] + s[kRadius] + (kTile - 1)) / kTile, down);
        for (i64 y = floor_within((s[kY] - s[kRadius]) / kTile, down); y < bottom; ++y)
          for (i64 x = left; x < right; ++x) {
            const i64 at = own[y * across + x]++;
            if (ids) ids[at] = order[i];
          }
      }
    }
  });
}

}  // namespace ha
