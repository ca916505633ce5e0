// Batched float32 GEMM: C = A B + bias. One of A's two strides is 1, and C is contiguous.
#include "layers/gemm.h"

namespace ha {
namespace {

// Filled by `multiply` in hyperacc/ops/layers/matmul/gemm.py. The fields a_* and b_* are strides.
struct Gemm {
  i64 batch, m, n, k, a_batch, a_row, a_column, b_batch, b_row, b_column, splits, add, threads;
};

// A task owns some rows and some columns of one result.
// With `bounds`, the matrices share one A and one C, of which matrix i has rows bounds[i] to bounds[i + 1].
// With `chosen`, only the g.m rows with those numbers are multiplied.
Status by_rows(const float* a, const float* b, const float* bias, float* c, const Gemm g, const i64* bounds,
               const i64* chosen = nullptr) {
  const i64 depth = even_piece(g.k, kDepth), width = even_piece(g.n, kBlock / depth, kPanel);
  const i64 blocks = ceil_div(g.n, width), parts = parts_for(g.batch * blocks, g.threads);
  return parallel_gemms(g.batch * parts * blocks, [&](Workspace& space, i64 task) {
    const i64 n = task % blocks * width, part = task / blocks % parts, matrix = task / blocks / parts;
    const i64 start = bounds ? bounds[matrix] : 0, rows = bounds ? bounds[matrix + 1] - start : g.m;
    const i64 first = start + rows * part / parts, last = start + rows * (part + 1) / parts;
    const i64 size = std::min(width, g.n - n), own = bounds ? matrix * g.n : 0;
    for (i64 k = 0; first < last && k < g.k; k += depth) {
      const i64 length = std::min(depth, g.k - k);
      pack(space.block, length, size, b + matrix * g.b_batch + k * g.b_row + n * g.b_column, g.b_row,
           g.b_column);
      i64 next = first;
      gemm(last - first, space.block, length, size, k || bias || g.add, [&]() HA_LAMBDA {
        const i64 row = chosen ? chosen[next++] : next++;
        const float* from = a + matrix * g.a_batch + row * g.a_row + k;
        float* to = c + ((bounds ? 0 : matrix * g.m) + row) * g.n + n;
        if (bias && !k) std::copy_n(bias + own + n, size, to);
        return std::pair(from, to);
      });
    }
  });
}

// For a transposed A, as in a weight's gradient. This is split-K: C is [batch, splits, m, n], each split sums
// its own range of K, and the caller adds them up. With `bounds`, those are the ranges, and one may be empty.
// With `chosen`, the sum has only the g.k terms with those numbers, and B's rows must be contiguous.
Status by_columns(const float* a, const float* b, float* c, const Gemm g, const i64* bounds,
                  const i64* chosen = nullptr) {
  const i64 width = even_piece(g.n, kBlock / kStripDepth, kPanel), blocks = ceil_div(g.n, width);
  const i64 results = g.batch * g.splits, parts = parts_for(results * blocks, g.threads);
  const i64 height = ceil_div(g.m, parts * kRows) * kRows;
  return parallel_gemms(results * blocks * parts, [&](Workspace& space, i64 task) {
    const i64 m = task % parts * height, n = task / parts % blocks * width, result = task / parts / blocks;
    const i64 count = std::min(height, g.m - m), size = std::min(width, g.n - n);
    const i64 matrix = result / g.splits, split = result % g.splits;
    const i64 first = bounds ? bounds[split] : g.k * split / g.splits;
    const i64 last = bounds ? bounds[split + 1] : g.k * (split + 1) / g.splits;
    if (count <= 0) return;
    const float *left = a + matrix * g.a_batch + m, *right = b + matrix * g.b_batch + n * g.b_column;
    i64 next = first;
    const auto advance = [&]() HA_LAMBDA {
      const i64 k = chosen ? chosen[next++] : next++;
      return Term{left + k * g.a_column, right + k * g.b_row};
    };
    float* to = c + (result * g.m + m) * g.n + n;
    sum_outer_products(space, last - first, count, size, g.add, to, g.n, advance, chosen ? 1 : g.b_column);
  });
}

}  // namespace

// With `add`, the product is added to what C holds. A bias needs an A that is not transposed.
HA_KERNEL(ha_gemm, const float* a, const float* b, const float* bias, float* c, const Gemm* g) {
  return g->a_column == 1 ? by_rows(a, b, bias, c, *g, nullptr) : by_columns(a, b, c, *g, nullptr);
}

// The two products of a gradient of which only the `chosen` rows, out of `all`, are not zero. They are in
// order. With `sums_rows`, A is transposed and they are the terms of the sum. Otherwise C gets zeros in its
// other rows.
HA_KERNEL(ha_gemm_of_rows, const float* a, const float* b, float* c, const Gemm* g, const i64* chosen,
          i64 all, i64 sums_rows) {
  const i64 count = sums_rows ? g->k : g->m;
  if (count < 1 || chosen[0] < 0 || chosen[count - 1] >= all || !std::is_sorted(chosen, chosen + count))
    return kBadIndex;
  if (sums_rows) return by_columns(a, b, c, *g, nullptr, chosen);
  const Status cleared = parallel_for(all, std::max<i64>(1, 32768 / g->n), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row)
      if (!std::binary_search(chosen, chosen + count, row)) std::fill_n(c + row * g->n, g->n, 0.0f);
  });
  return cleared == kOk ? by_rows(a, b, nullptr, c, *g, nullptr, chosen) : cleared;
}

// The products of stacked experts, each of which has a bias of its own. Threads take whole experts.
// With `sums_rows`, A is transposed and there are `splits` experts. Otherwise there are `batch`.
HA_KERNEL(ha_grouped_gemm, const float* a, const float* b, const float* bias, float* c, const Gemm* g,
          const i64* bounds, i64 sums_rows) {
  const i64 *last = bounds + (sums_rows ? g->splits : g->batch), rows = sums_rows ? g->k : g->m;
  if (*bounds < 0 || *last > rows || !std::is_sorted(bounds, last + 1)) return kBadIndex;
  return sums_rows ? by_columns(a, b, c, *g, bounds) : by_rows(a, b, bias, c, *g, bounds);
}

}  // namespace ha
