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

struct alignas(64) Workspace {
  float block[kBlock], strip[kStrip * kStripDepth];
};

// Packs B, whose row k starts at row(k), as [panels, depth, kPanel]. Columns beyond `width` are zero.
template <class Row>
HA_INLINE void pack_rows(float* block, i64 depth, i64 width, Row row) {
  for (i64 k = 0; k < depth; ++k) {
    const float *from = row(k), *ahead = row(std::min(k + 6, depth - 1));
    for (i64 n = 0; n < width; n += kPanel) {
      float* to = block + n * depth + k * kPanel;
      for (i64 i = 0; i < kPanel; i += kLine) __builtin_prefetch(ahead + n + i);
      if (n + kPanel <= width) std::memcpy(to, from + n, kPanel * sizeof(float));
      else std::fill(std::copy(from + n, from + width, to), to + kPanel, 0.0f);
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

// Up to kRows rows of A and of C. The pointers beyond `count` repeat the last.
struct Rows {
  const float* a[kRows];
  float* c[kRows];
  i64 count;
};

// The micro-kernel: one tile of C, at `column`, with at most kHeight rows and kWidth vectors. A row of A has
// its values kStep apart.
template <i64 kStep, i64 kHeight, i64 kWidth>
HA_INLINE void gemm_tile(const Rows& rows, const float* panel, i64 depth, i64 column, i64 width, bool add) {
  constexpr i64 kColumns = kWidth * kLanes;
  Vec sums[kHeight][kWidth] = {};
  for (i64 r = 0; r < kHeight; ++r)
    for (i64 i = kLine - 1; i < std::max(kColumns, kLine); i += kLine)
      __builtin_prefetch(rows.c[r] + column + i, 1);
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; ++k) {
    Vec b[kWidth];
    for (i64 v = 0; v < kWidth; ++v) b[v] = load(panel + k * kPanel + v * kLanes);
#pragma GCC unroll 6
    for (i64 r = 0; r < kHeight; ++r) {
      const Vec a = broadcast(kStep == 1 ? rows.a[r][k] : rows.a[0][k * kStep + r]);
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
template <i64 kStep, i64 kHeight, i64 kWidth = kVectors>
HA_INLINE void gemm_panel(const Rows& rows, const float* panel, i64 depth, i64 column, i64 width, bool add) {
  if constexpr (kWidth > 1)
    if (width - column <= (kWidth - 1) * kLanes)
      return gemm_panel<kStep, kHeight, kWidth - 1>(rows, panel, depth, column, width, add);
  gemm_tile<kStep, kHeight, kWidth>(rows, panel, depth, column, width, add);
}

// Multiplies rows by a packed block. Between the tiles it calls fetch(0), ..., fetch(fetches - 1), which
// prefetch the part of A that comes next.
template <i64 kStep, class Fetch>
__attribute__((noinline)) void gemm_rows(const Rows& rows, const float* block, i64 depth, i64 width, bool add,
                                         i64 fetches, Fetch fetch) {
  for (i64 column = 0, i = 0; column < width; column += kPanel) {
    for (; i < fetches && i * width < (column + kPanel) * fetches; ++i) fetch(i);
    if (rows.count > 4) gemm_panel<kStep, kRows>(rows, block + column * depth, depth, column, width, add);
    else gemm_panel<kStep, 4>(rows, block + column * depth, depth, column, width, add);
  }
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

// C (+)= A' B, where row k of A starts at row(k) and has `count` values, and C's rows are `stride` apart.
template <class Row>
HA_INLINE void gemm_transposed(Workspace& space, i64 count, i64 depth, i64 width, bool add, float* c,
                               i64 stride, Row row) {
  for (i64 first = 0; first < count; first += kStrip) {
    const i64 size = std::min(kStrip, count - first);
    for (i64 k = 0; k < depth; ++k) {
      const float *from = row(k) + first, *ahead = row(std::min(k + 12, depth - 1)) + first;
      for (i64 m = 0; m < kStrip; m += 16) __builtin_prefetch(ahead + m);
      for (i64 m = 0; m < size; m += kRows) {
        float* to = space.strip + m * depth + k * kRows;
        if (m + kRows <= size) std::memcpy(to, from + m, kRows * sizeof(float));
        else
          for (i64 r = 0; r < kRows; ++r) to[r] = m + r < size ? from[m + r] : 0;
      }
    }
    for (i64 m = 0; m < size; m += kRows) {
      Rows rows{{space.strip + m * depth}, {}, std::min(kRows, size - m)};
      for (i64 r = 0; r < kRows; ++r) rows.c[r] = c + (first + m + std::min(r, rows.count - 1)) * stride;
      const i64 begin = depth * m / kStrip;
      const i64 end = first + kStrip < count ? depth * (m + kRows) / kStrip : begin;
      gemm_rows<kRows>(rows, space.block, depth, width, add, end - begin, [&](i64 k) HA_LAMBDA {
        for (i64 i = 0; i < kStrip; i += kLine) __builtin_prefetch(row(begin + k) + first + kStrip + i, 0, 2);
      });
    }
  }
}

// A row of A and the same row of B.
struct Term {
  const float *a, *b;
};

// C (+)= A' B, for any number of rows. Each call of advance() gives the next.
template <class Advance>
HA_INLINE void sum_outer_products(Workspace& space, i64 terms, i64 count, i64 width, bool add, float* c,
                                  i64 stride, Advance advance) {
  for (i64 m = 0; !terms && !add && m < count; ++m) std::fill_n(c + m * stride, width, 0.0f);
  for (i64 k = 0, depth; k < terms; k += depth) {
    depth = even_piece(terms - k, kStripDepth);
    Term rows[kStripDepth];
    for (i64 i = 0; i < depth; ++i) rows[i] = advance();
    pack_rows(space.block, depth, width, [&](i64 i) HA_LAMBDA { return rows[i].b; });
    gemm_transposed(space, count, depth, width, add || k, c, stride, [&](i64 i) HA_LAMBDA { return rows[i].a; });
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
