// The building blocks of a float32 GEMM, C += A B, whose rows may lie anywhere in memory.
// A block of B is packed into panels and stays in L2, while six rows of A at a time stay in L1.
// Each value of C is summed in one order, however the work is split.
#pragma once

#include <memory>
#include <new>
#include <numeric>
#include <tuple>

#include "core/common.h"

namespace ha {

// The values in a cache line.
constexpr i64 kLine = 16;
// A tile of C fills the registers.
constexpr i64 kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kPanel = kVectors * kLanes;
// `depth` is always a length along K, and kDepth is the longest that one pass over C takes. kBlock is the
// most values in a packed block of B. That is half of L2, which is twice as large on CPUs with AVX-512.
constexpr i64 kDepth = 512, kBlock = 8 * 1024 * std::max<i64>(kLanes, 8);
// A transposed A is packed in strips: whole cache lines and whole tiles wide, and at most this deep.
constexpr i64 kStrip = 48, kStripDepth = 256;

HA_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// The size of the fewest equal pieces, each a multiple of `unit`, that cover `total` with at most `most`
// each.
HA_INLINE i64 even_piece(i64 total, i64 most, i64 unit = 1) {
  return ceil_div(ceil_div(total, ceil_div(total, most / unit * unit)), unit) * unit;
}

// Into how many parts to cut each of `tasks`, so that the threads get equal shares.
HA_INLINE i64 parts_for(i64 tasks, i64 threads) {
  return tasks >= 8 * threads ? 1 : threads / std::gcd(threads, tasks);
}

// From one tile's part of a strip to the next. The extra line keeps them out of one another's cache sets.
constexpr i64 kTileStride = kRows * kStripDepth + kLine;

struct alignas(64) Workspace {
  float block[kBlock], strip[kStrip / kRows * kTileStride];
};

// Packs B, whose row k starts at row(k), as [panels, depth, kPanel]. Columns beyond `width` are zero.
template <class Row>
HA_INLINE void pack_rows(float* block, i64 depth, i64 width, Row row) {
  for (i64 k = 0; k < depth; ++k) {
    const float *from = row(k), *ahead = row(std::min(k + 6, depth - 1));
    for (i64 n = 0; n < width; n += kPanel) {
      float* to = block + n * depth + k * kPanel;
      for (i64 i = 0; i < kPanel && n + i < width; i += kLine) __builtin_prefetch(ahead + n + i);
      if (n + kPanel <= width) std::memcpy(to, from + n, kPanel * sizeof(float));
      else
        for (i64 i = 0; i < kPanel; i += kLanes)
          store(to + i, n + i + kLanes <= width ? load(from + n + i)
                        : n + i < width         ? load(from + n + i, width - n - i)
                                                : Vec{});
    }
  }
}

// The same for B[k][n] = from[k * k_stride + n * n_stride].
inline void pack(float* block, i64 depth, i64 width, const float* from, i64 k_stride, i64 n_stride) {
  if (n_stride == 1)
    return pack_rows(block, depth, width, [&](i64 k) HA_LAMBDA { return from + k * k_stride; });
  for (i64 n = 0; n < ceil_div(width, kPanel) * kPanel; n += kLanes) {
    float* to = block + n / kPanel * kPanel * depth + n % kPanel;
    i64 k = 0;
    for (; k_stride == 1 && n + kLanes <= width && k + kLanes <= depth; k += kLanes) {
      Vec square[kLanes];
      for (i64 i = 0; i < kLanes; ++i) {
        square[i] = load(from + (n + i) * n_stride + k);
        __builtin_prefetch(from + (n + kLanes + i) * n_stride + k);
      }
      transpose(square);
      for (i64 i = 0; i < kLanes; ++i) store(to + (k + i) * kPanel, square[i]);
    }
    for (; k < depth; ++k)
      for (i64 i = 0; i < kLanes; ++i)
        to[k * kPanel + i] = n + i < width ? from[k * k_stride + (n + i) * n_stride] : 0;
  }
}

// A row of A and the same row of B.
struct Term {
  const float *a, *b;
};

// Up to kRows rows of A and of C. The pointers beyond `count` repeat the last.
struct Rows {
  const float* a[kRows];
  float* c[kRows];
  i64 count;
  // For a transposed A that is read in place: its rows, and the first of the tile's columns.
  const Term* terms;
  i64 first;
};

// Two ranges of memory, which the micro-kernel prefetches from front to back, a few bytes at each of its
// steps. Spread so evenly, the reading overlaps with the arithmetic.
struct Streams {
  uintptr_t a, a_step, b, b_step;
  HA_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(a += a_step), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(b += b_step), 0, 2);
  }
};

struct NoStreams {
  HA_INLINE void advance() {}
};

// The micro-kernel: one tile of C, at `column`, with at most kHeight rows and kWidth vectors. A row of A has
// its values kStep apart. With a kStep of 0, A is transposed and read in place.
template <i64 kStep, i64 kHeight, i64 kWidth, class Ahead>
HA_INLINE void gemm_tile(const Rows& rows, const float* panel, i64 depth, i64 column, i64 width, bool add,
                         Ahead& ahead) {
  constexpr i64 kColumns = kWidth * kLanes;
  Vec sums[kHeight][kWidth] = {};
  for (i64 r = 0; r < kHeight; ++r)
    for (i64 i = kLine - 1; i < std::max(kColumns, kLine); i += kLine)
      __builtin_prefetch(rows.c[r] + column + i, 1);
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; ++k) {
    ahead.advance();
    const float* in_place = kStep == 0 ? rows.terms[k].a + rows.first : nullptr;
    Vec b[kWidth];
    for (i64 v = 0; v < kWidth; ++v) b[v] = load(panel + k * kPanel + v * kLanes);
#pragma GCC unroll 6
    for (i64 r = 0; r < kHeight; ++r) {
      const Vec a = broadcast(kStep == 0   ? in_place[r]
                              : kStep == 1 ? rows.a[r][k]
                                           : rows.a[0][k * kStep + r]);
      for (i64 v = 0; v < kWidth; ++v) sums[r][v] += a * b[v];
    }
  }
  if (rows.count == kHeight && column + kColumns <= width) {
#pragma GCC unroll 6
    for (i64 r = 0; r < kHeight; ++r) {
      float* to = rows.c[r] + column;
      for (i64 v = 0; v < kWidth; ++v)
        store(to + v * kLanes, add ? sums[r][v] + load(to + v * kLanes) : sums[r][v]);
    }
    return;
  }
  float edge[kHeight][kColumns];
#pragma GCC unroll 6
  for (i64 r = 0; r < kHeight; ++r)
    for (i64 v = 0; v < kWidth; ++v) store(edge[r] + v * kLanes, sums[r][v]);
  for (i64 r = 0; r < rows.count; ++r)
    each_vector(0, std::min(kColumns, width - column), [&](i64 i, i64 n) HA_LAMBDA {
      float* to = rows.c[r] + column + i;
      store(to, add ? load(edge[r] + i) + load(to, n) : load(edge[r] + i), n);
    });
}

// The narrowest tile that covers what is left of the width.
template <i64 kStep, i64 kHeight, i64 kWidth = kVectors, class Ahead>
HA_INLINE void gemm_panel(const Rows& rows, const float* panel, i64 depth, i64 column, i64 width, bool add,
                          Ahead& ahead) {
  if constexpr (kWidth > 1)
    if (width - column <= (kWidth - 1) * kLanes)
      return gemm_panel<kStep, kHeight, kWidth - 1>(rows, panel, depth, column, width, add, ahead);
  gemm_tile<kStep, kHeight, kWidth>(rows, panel, depth, column, width, add, ahead);
}

// Multiplies rows by a packed block. Between the tiles it calls fetch(0), ..., fetch(fetches - 1), which
// prefetch the part of A that comes next.
template <i64 kStep, class Fetch, class Ahead = NoStreams>
__attribute__((noinline)) Ahead gemm_rows(const Rows& rows, const float* block, i64 depth, i64 width,
                                          bool add, i64 fetches, Fetch fetch, Ahead ahead = {}) {
  for (i64 column = 0, i = 0; column < width; column += kPanel) {
    for (; i < fetches && i * width < (column + kPanel) * fetches; ++i) fetch(i);
    if (rows.count > 4)
      gemm_panel<kStep, kRows>(rows, block + column * depth, depth, column, width, add, ahead);
    else gemm_panel<kStep, 4>(rows, block + column * depth, depth, column, width, add, ahead);
  }
  return ahead;
}

// C (+)= A B for `count` rows. Each call of advance() gives the next row of A and that of C.
template <class Advance>
HA_INLINE void gemm(i64 count, const float* block, i64 depth, i64 width, bool add, Advance advance) {
  const auto take = [&](Rows& rows) HA_LAMBDA {
    rows.count = std::min(count, kRows);
    count -= rows.count;
    for (i64 r = 0; r < kRows; ++r)
      std::tie(rows.a[r], rows.c[r]) =
          r == 0 || r < rows.count ? advance() : std::pair(rows.a[r - 1], rows.c[r - 1]);
  };
  if (count <= 0) return;
  Rows pair[2];  // the rows being multiplied, and the next ones, which are prefetched meanwhile
  take(pair[0]);
  for (int now = 0, last = false; !last; now ^= 1) {
    last = count == 0;
    if (!last) take(pair[now ^ 1]);
    const Rows& next = pair[now ^ 1];
    gemm_rows<1>(pair[now], block, depth, width, add, last ? 0 : ceil_div(depth, kLine),
                 [&](i64 i) HA_LAMBDA {
                   for (const float* row : next.a) __builtin_prefetch(row + i * kLine, 0, 2);
                 });
  }
}

// Packs `size` columns of A, from `first` on, as [tiles, depth, kRows]. Its rows have `count` values.
inline void pack_strip(float* strip, const Term* terms, i64 depth, i64 first, i64 size, i64 count) {
  for (i64 k = 0; k < depth; ++k) {
    const float* from = terms[k].a + first;
    for (i64 m = 0; m < size; m += kLine)
      __builtin_prefetch(terms[std::min(k + 12, depth - 1)].a + first + m);
    float* to = strip + k * kRows;
    i64 m = 0;
    // Eight values are one instruction. The next row overwrites the two that are too many.
    for (; m < size && first + m + 8 <= count; m += kRows, to += kTileStride) std::memcpy(to, from + m, 32);
    for (; m < size; m += kRows, to += kTileStride)
      if (m + kRows <= size) std::memcpy(to, from + m, kRows * sizeof(float));
      else
        for (i64 r = 0; r < kRows; ++r) to[r] = m + r < size ? from[m + r] : 0;
  }
}

// The most values of A and B together that are worth prefetching whole, beside the present ones in L2.
constexpr i64 kStreamed = kBlock / 2;

// C (+)= A' B for `depth` terms, whose B is packed. C has `count` rows, which are `stride` apart. Meanwhile
// it prefetches the `coming` terms that follow those in the array, if they lie close together.
inline void gemm_transposed(Workspace& space, const Term* terms, i64 depth, i64 coming, i64 count, i64 width,
                            bool add, float* c, i64 stride) {
  const Term from = terms[coming ? depth : 0], to = terms[coming ? depth + coming - 1 : 0];
  const i64 a_span = to.a - from.a + count, b_span = to.b - from.b + width;
  const bool streams = coming && a_span + b_span <= std::min(kStreamed, coming * (count + width)) * 3 / 2;
  const i64 steps = ceil_div(count, kRows) * ceil_div(width, kPanel) * depth;
  const auto step = [=](i64 span) { return uintptr_t(std::min<i64>(64, ceil_div(span * 4, steps))); };
  Streams ahead{uintptr_t(from.a), step(a_span), uintptr_t(from.b), step(b_span)};
  for (i64 first = 0; first < count; first += kStrip) {
    const i64 size = std::min(kStrip, count - first);
    const i64 whole = streams ? size / kRows * kRows : 0;  // what has been prefetched needs no packing
    if (whole < size)
      pack_strip(space.strip + whole / kRows * kTileStride, terms, depth, first + whole, size - whole, count);
    for (i64 m = 0; m < size; m += kRows) {
      Rows rows{{space.strip + m / kRows * kTileStride}, {}, std::min(kRows, size - m)};
      for (i64 r = 0; r < kRows; ++r) rows.c[r] = c + (first + m + std::min(r, rows.count - 1)) * stride;
      if (m < whole) {
        rows.terms = terms, rows.first = first + m;
        ahead = gemm_rows<0>(rows, space.block, depth, width, add, 0, [](i64) {}, ahead);
        continue;
      }
      // A packed tile fetches its share of the next strip.
      const i64 begin = depth * m / kStrip,
                end = first + kStrip < count ? depth * (m + kRows) / kStrip : begin;
      gemm_rows<kRows>(rows, space.block, depth, width, add, end - begin, [&](i64 k) HA_LAMBDA {
        for (i64 i = 0; i < kStrip; i += kLine)
          __builtin_prefetch(terms[begin + k].a + first + kStrip + i, 0, 2);
      });
    }
  }
}

// C (+)= A' B, for any number of terms. Each call of advance() gives the next. A row of B has its values
// `b_step` apart. If that is not 1, the rows themselves must be evenly spaced.
template <class Advance>
HA_INLINE void sum_outer_products(Workspace& space, i64 total, i64 count, i64 width, bool add, float* c,
                                  i64 stride, Advance advance, i64 b_step = 1) {
  for (i64 m = 0; !total && !add && m < count; ++m) std::fill_n(c + m * stride, width, 0.0f);
  // Narrow terms go in portions that can be prefetched, unless those would be too short for a pass over C.
  const i64 portion = kStreamed / (count + width),
            most = portion < 64 ? kStripDepth : std::min(portion, kStripDepth);
  Term terms[2 * kStripDepth];
  for (i64 k = 0, held = 0, depth; k < total; k += depth) {
    for (; held < std::min(total - k, 2 * most); ++held) terms[held] = advance();
    depth = even_piece(total - k, most);
    if (b_step == 1) pack_rows(space.block, depth, width, [&](i64 i) HA_LAMBDA { return terms[i].b; });
    else pack(space.block, depth, width, terms[0].b, terms[depth > 1].b - terms[0].b, b_step);
    held -= depth;
    gemm_transposed(space, terms, depth, b_step == 1 ? std::min(held, most) : 0, count, width, add || k, c,
                    stride);
    std::copy_n(terms + depth, held, terms);
  }
}

// This thread's workspace, which is too large for its stack. Null if the allocation failed.
template <class Space>
Space* workspace() {
  static thread_local std::unique_ptr<Space> own;
  if (!own) own.reset(new (std::nothrow) Space);
  return own.get();
}

// Calls body(workspace, task) for each task.
template <class Space = Workspace, class Body>
Status parallel_gemms(i64 tasks, Body body) {
  std::atomic<bool> out_of_memory{false};
  const Status status = parallel_tasks(tasks, [&](i64 task) {
    if (Space* space = workspace<Space>()) body(*space, task);
    else out_of_memory = true;
  });
  return out_of_memory ? kNoMemory : status;
}

}  // namespace ha
