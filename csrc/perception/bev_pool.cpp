// BEVFusion's pooling: each interval of rows is summed into one cell of a grid.
#include "core/scratch.h"

namespace ha {
namespace {

// Mirrored by `_operands` in hyperacc/ops/perception/bev_pool/__init__.py.
struct Sizes {
  i64 rows, channels, intervals, batch, depth, height, width;

  i64 cells() const { return batch * depth * height * width; }
};

struct Coords {
  int32_t x, y, z, item;

  bool operator!=(const Coords& other) const { return std::memcmp(this, &other, sizeof other); }
};

struct Interval {
  int32_t start, length;
};

// Intervals differ in length a thousandfold, so threads claim this many cells at a time.
constexpr i64 kCells = 128;

// Calls body(cell, interval) for every cell. A cell without an interval gets an empty one.
// Each interval lies within the rows, all its rows name its cell, and no other has that cell. So none
// overlap.
template <class Body>
Status each_cell(const Sizes& s, const Coords* coords, const Interval* intervals, Body body) {
  const Scratch<Interval> owners(s.cells());
  if (!owners) return kNoMemory;
  for (i64 i = 0; i < s.intervals; ++i) {
    const auto [start, length] = intervals[i];
    if (start < 0 || length < 0 || i64(start) + length > s.rows) return kBadIndex;
    if (!length) continue;
    const auto [x, y, z, item] = coords[start];
    if (std::min({x, y, z, item}) < 0 || x >= s.height || y >= s.width || z >= s.depth || item >= s.batch)
      return kBadIndex;
    Interval& owner = owners[((item * s.depth + z) * s.height + x) * s.width + y];
    if (owner.length) return kBadIndex;
    owner = intervals[i];
  }
  std::atomic<bool> valid{true};
  const Status status = parallel_tasks((s.cells() + kCells - 1) / kCells, [&](i64 task) {
    for (i64 cell = task * kCells; cell < std::min(s.cells(), (task + 1) * kCells); ++cell) {
      const Interval own = owners[cell];
      const Coords* first = coords + own.start;
      if (std::any_of(first, first + own.length, [&](const Coords& c) { return c != *first; })) valid = false;
      else body(cell, own);
    }
  });
  return valid ? status : kBadIndex;
}

// Rows are summed in groups that stay in L1 while each vector of channels goes down them.
constexpr i64 kGroup = 8;

}  // namespace

// x [rows, channels] to out [batch, depth, height, width, channels]
HA_KERNEL(ha_bev_pool_forward, const Sizes* sizes, const Coords* coords, const Interval* intervals,
          const float* x, float* out) {
  const i64 channels = sizes->channels;
  return each_cell(*sizes, coords, intervals, [&](i64 cell, Interval own) {
    float* sums = out + cell * channels;
    std::fill(sums, sums + channels, 0);
    for (i64 done = 0; done < own.length; done += kGroup) {
      const i64 count = std::min(kGroup, own.length - done);
      const float* rows = x + (own.start + done) * channels;
      prefetch(rows + 2 * kGroup * channels, count * channels);
      each_vector(0, channels, [&](i64 c, i64 n) HA_LAMBDA {
        Vec total{};
        for (i64 row = 0; row < count; ++row) total += load(rows + row * channels + c, n);
        store(sums + c, total + load(sums + c, n), n);
      });
    }
  });
}

// Writes only the rows that lie in an interval.
HA_KERNEL(ha_bev_pool_backward, const Sizes* sizes, const Coords* coords, const Interval* intervals,
          const float* grad, float* d_x) {
  const i64 channels = sizes->channels;
  return each_cell(*sizes, coords, intervals, [&](i64 cell, Interval own) {
    const float* from = grad + cell * channels;
    for (i64 row = own.start; row < own.start + own.length; ++row)
      each_vector(0, channels,
                  [&](i64 c, i64 n) HA_LAMBDA { store(d_x + row * channels + c, load(from + c, n), n); });
  });
}

}  // namespace ha
