// Sparse convolution as matrix products on rows where they lie: nothing is gathered or scattered.
// Each value is summed in one order, whatever the number of threads.
#include "core/scratch.h"
#include "layers/gemm.h"

namespace ha {
namespace {

// Mirrored by `_sizes` in hyperacc/ops/perception/sparse_conv/__init__.py.
// The pairs are [positions, 2, room]. Their half `side` has rows of the source [sources, depth], and the
// other half rows of the target [targets, width].
struct Sizes {
  i64 positions, room, side, sources, depth, targets, width;
};

struct Pair {
  int32_t source, target;
};

// The pairs of one position of the filter.
struct Pairs {
  const int32_t *source, *target;
  i64 count;

  Pairs(const Sizes& s, const int32_t* pairs, const int32_t* counts, i64 position)
      : source(pairs + (2 * position + s.side) * s.room),
        target(pairs + (2 * position + 1 - s.side) * s.room),
        count(counts[position]) {}

  bool are_valid(const Sizes& s) const {
    if (count < 0 || count > s.room) return false;
    uint32_t last_source = 0, last_target = 0;  // unsigned, so a negative row is too large
    for (i64 i = 0; i < count; ++i) {
      last_source = std::max<uint32_t>(last_source, source[i]);
      last_target = std::max<uint32_t>(last_target, target[i]);
    }
    return !count || (last_source < s.sources && last_target < s.targets);
  }
};

// A task owns this many rows of the target, which stay in L2 while each position adds to them.
constexpr i64 kOwned = 512;

// A counting sort by task. Afterwards, task t has the pairs from starts[t] to starts[t + 1].
void sort_by_task(const Pairs& pairs, i64 tasks, int32_t* starts, Pair* sorted) {
  for (i64 i = 0; i < pairs.count; ++i) ++starts[uint32_t(pairs.target[i]) / kOwned];
  std::partial_sum(starts, starts + tasks + 1, starts);
  for (i64 i = pairs.count; i--;)
    sorted[--starts[uint32_t(pairs.target[i]) / kOwned]] = {pairs.source[i], pairs.target[i]};
}

// The filters' gradient takes so many pairs at a time, whose rows stay in L1.
constexpr i64 kChunk = 32;

struct Chunk {
  // The rows of this chunk's `count` pairs, and after those the rows of the next.
  const float *source[2 * kChunk], *target[2 * kChunk];
  i64 count, fetched, known;

  // Prefetches the rows of a few more of the next chunk's pairs.
  HA_INLINE void fetch(const Sizes& s, i64 pairs) {
    for (const i64 end = std::min(known, fetched + pairs); fetched < end; ++fetched) {
      for (i64 i = 0; i < s.depth; i += kLine) __builtin_prefetch(source[fetched] + i, 0, 2);
      for (i64 i = 0; i < s.width; i += kLine) __builtin_prefetch(target[fetched] + i, 0, 2);
    }
  }
};

// Adds the chunk's outer products to the tile of `sums` at `row` and `column`. Its last vector has `last`
// values.
template <i64 kHeight, i64 kWidth>
HA_INLINE void add_tile(const Chunk& chunk, float* sums, i64 stride, i64 row, i64 column, i64 last) {
  const auto lanes = [&](i64 v) HA_LAMBDA { return v + 1 < kWidth ? kLanes : last; };
  Vec tile[kHeight][kWidth] = {};
  for (i64 i = 0; i < chunk.count; ++i) {
    Vec b[kWidth];
    for (i64 v = 0; v < kWidth; ++v) b[v] = load(chunk.target[i] + column + v * kLanes, lanes(v));
#pragma GCC unroll 16
    for (i64 r = 0; r < kHeight; ++r) {
      const Vec a = broadcast(chunk.source[i][row + r]);
      for (i64 v = 0; v < kWidth; ++v) tile[r][v] += a * b[v];
    }
  }
#pragma GCC unroll 16
  for (i64 r = 0; r < kHeight; ++r)
    for (i64 v = 0; v < kWidth; ++v) {
      float* to = sums + (row + r) * stride + column + v * kLanes;
      store(to, tile[r][v] + load(to, lanes(v)), lanes(v));
    }
}

// The same for all rows of kWidth vectors from `row` on, in the tallest tiles that fit.
template <i64 kWidth, i64 kHeight = kWidth == kVectors ? kRows : 4 * kVectors / kWidth>
HA_INLINE void add_panel(const Sizes& s, Chunk& chunk, float* sums, i64 column, i64 last = kLanes,
                         i64 row = 0) {
  const i64 share = ceil_div(kChunk * kHeight * kWidth * kLanes, s.depth * s.width);
  for (; row + kHeight <= s.depth; row += kHeight) {
    chunk.fetch(s, share);
    add_tile<kHeight, kWidth>(chunk, sums, s.width, row, column, last);
  }
  if constexpr (kHeight > 1)
    add_panel<kWidth, (kHeight > 4 ? 4 : kHeight / 2)>(s, chunk, sums, column, last, row);
}

void add_outer_products(const Sizes& s, Chunk& chunk, float* sums) {
  i64 column = 0;
  for (; column + kPanel <= s.width; column += kPanel) add_panel<kVectors>(s, chunk, sums, column);
  for (; column + 2 * kLanes <= s.width; column += 2 * kLanes) add_panel<2>(s, chunk, sums, column);
  for (; column + kLanes <= s.width; column += kLanes) add_panel<1>(s, chunk, sums, column);
  if (column < s.width) add_panel<1>(s, chunk, sums, column, s.width - column);
}

}  // namespace

// target[t] = the sum of source[s] x filters[position] over all pairs (s, t). Each filter is [depth, width],
// or with `transposed` [width, depth]. `sorted` is scratch of the size of `pairs`.
HA_KERNEL(ha_sparse_conv, const Sizes* sizes, const float* source, const float* filters, i64 transposed,
          const int32_t* pairs, const int32_t* counts, Pair* sorted, float* target) {
  const Sizes& s = *sizes;
  const i64 tasks = ceil_div(s.targets, kOwned), packed_size = s.depth * ceil_div(s.width, kPanel) * kPanel;
  const Scratch<int32_t> starts(s.positions * (tasks + 1));
  const Scratch<float> packed(s.positions * packed_size);
  if (!starts || !packed) return kNoMemory;

  std::atomic<bool> valid{true};
  const Status status = parallel_tasks(s.positions, [&](i64 position) {
    const Pairs own(s, pairs, counts, position);
    if (own.are_valid(s))
      sort_by_task(own, tasks, starts + position * (tasks + 1), sorted + position * s.room);
    else valid = false;
    pack(packed + position * packed_size, s.depth, s.width, filters + position * s.depth * s.width,
         transposed ? 1 : s.width, transposed ? s.depth : 1);
  });
  if (status != kOk || !valid) return valid ? status : kBadIndex;

  return parallel_tasks(tasks, [&](i64 task) {
    std::fill(target + task * kOwned * s.width, target + std::min(s.targets, (task + 1) * kOwned) * s.width,
              0);
    for (i64 position = 0; position < s.positions; ++position) {
      const int32_t* start = starts + position * (tasks + 1) + task;
      const Pair* pair = sorted + position * s.room + start[0];
      gemm(start[1] - start[0], packed + position * packed_size, s.depth, s.width, true, [&]() HA_LAMBDA {
        const Pair rows = *pair++;
        return std::pair(source + rows.source * s.depth, target + rows.target * s.width);
      });
    }
  });
}

// The filters' gradient, as [parts, positions, depth, width] for the caller to sum. `target` is the gradient
// of the result.
HA_KERNEL(ha_sparse_conv_filters, const Sizes* sizes, const float* source, const float* target,
          const int32_t* pairs, const int32_t* counts, i64 parts, float* d_filters) {
  const Sizes& s = *sizes;
  std::atomic<bool> valid{true};
  // The positions of one part follow each other, as they read much the same rows.
  const Status status = parallel_tasks(parts * s.positions, [&](i64 task) {
    Pairs own(s, pairs, counts, task % s.positions);
    if (own.count < 0 || own.count > s.room) return void(valid = false);
    const i64 part = task / s.positions, first = own.count * part / parts;
    own.source += first, own.target += first, own.count = own.count * (part + 1) / parts - first;
    if (!own.are_valid(s)) return void(valid = false);

    float* sums = d_filters + task * s.depth * s.width;
    std::fill(sums, sums + s.depth * s.width, 0);
    Chunk chunk;
    for (i64 done = 0; done < own.count; done += kChunk) {
      chunk.count = chunk.fetched = std::min(kChunk, own.count - done);
      chunk.known = std::min(2 * kChunk, own.count - done);
      for (i64 i = 0; i < chunk.known; ++i) {
        chunk.source[i] = source + own.source[done + i] * s.depth;
        chunk.target[i] = target + own.target[done + i] * s.width;
      }
      add_outer_products(s, chunk, sums);
    }
  });
  return valid ? status : kBadIndex;
}

}  // namespace ha
