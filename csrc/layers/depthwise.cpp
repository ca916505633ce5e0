// Depthwise convolution in float32. Images are [N, H, W, C] and the weight is [kernel positions, C].
#include "core/common.h"

namespace ha {
namespace {

// Mirrors `Depthwise.MAX_POSITIONS` in hyperacc/ops/layers/conv/kernels.py.
constexpr i64 kMaxPositions = 121;

// Filled by `Depthwise` in the same file.
struct Geometry {
  i64 n, c, h, w, out_h, out_w, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
};

// out[c] = sum over the pairs of a[c] * b[c], added to what `out` holds if kAdd.
template <bool kAdd, class Pair>
HA_INLINE void sum_products(float* out, i64 channels, i64 pairs, Pair pair) {
  i64 c = 0;
  for (; c + 4 * kLanes <= channels; c += 4 * kLanes) {
    Vec sums[4] = {};
    for (i64 p = 0; p < pairs; ++p) {
      const auto [a, b] = pair(p);
      for (i64 v = 0; v < 4; ++v) sums[v] += load(a + c + v * kLanes) * load(b + c + v * kLanes);
    }
    for (i64 v = 0; v < 4; ++v)
      store(out + c + v * kLanes, kAdd ? sums[v] + load(out + c + v * kLanes) : sums[v]);
  }
  each_vector(c, channels, [&](i64 i, i64 n) HA_LAMBDA {
    Vec total = kAdd ? load(out + i, n) : Vec{};
    for (i64 p = 0; p < pairs; ++p) {
      const auto [a, b] = pair(p);
      total += load(a + i, n) * load(b + i, n);
    }
    store(out + i, total, n);
  });
}

// Along one axis: the source pixel that kernel offset `k` connects to the result's pixel `at`, or -1 for
// none. In backward, the source is the output's gradient.
template <bool kBackward>
HA_INLINE i64 source_index(i64 at, i64 k, i64 stride, i64 pad, i64 size) {
  i64 from = kBackward ? at + pad - k : at * stride - pad + k;
  if (kBackward && stride > 1 && from >= 0)
    from = uint32_t(from) % uint32_t(stride) ? -1 : uint32_t(from) / uint32_t(stride);
  return from >= 0 && from < size ? from : -1;
}

template <bool kBackward>
Status correlate(const float* source, const float* weight, float* result, const Geometry g) {
  if (g.kernel_h * g.kernel_w > kMaxPositions) return kUnsupported;
  const i64 h = kBackward ? g.h : g.out_h, w = kBackward ? g.w : g.out_w;
  const i64 source_h = kBackward ? g.out_h : g.h, source_w = kBackward ? g.out_w : g.w;
  return parallel_for(g.n * h, row_grain(w * g.c), [&](i64 begin, i64 end) {
    std::pair<const float*, const float*> lines[kMaxPositions], operands[kMaxPositions];
    for (i64 row = begin; row < end; ++row) {
      i64 line_count = 0;
      for (i64 ky = 0; ky < g.kernel_h; ++ky)
        if (const i64 y = source_index<kBackward>(row % h, ky, g.stride_h, g.pad_h, source_h); y >= 0)
          lines[line_count++] = {source + (row / h * source_h + y) * source_w * g.c,
                                 weight + ky * g.kernel_w * g.c};
      for (i64 column = 0; column < w; ++column) {
        i64 count = 0;
        for (i64 kx = 0; kx < g.kernel_w; ++kx)
          if (const i64 x = source_index<kBackward>(column, kx, g.stride_w, g.pad_w, source_w); x >= 0)
            for (i64 l = 0; l < line_count; ++l)
              operands[count++] = {lines[l].first + x * g.c, lines[l].second + kx * g.c};
        sum_products<false>(result + (row * w + column) * g.c, g.c, count,
                            [&](i64 p) HA_LAMBDA { return operands[p]; });
      }
    }
  });
}

}  // namespace

HA_KERNEL(ha_depthwise_forward, const float* x, const float* weight, float* y, const Geometry* g) {
  return correlate<false>(x, weight, y, *g);
}

HA_KERNEL(ha_depthwise_input_grad, const float* grad, const float* weight, float* dx, const Geometry* g) {
  return correlate<true>(grad, weight, dx, *g);
}

// `partial` is a zeroed [blocks, kernel positions, C]. Each block of output rows sums into its own part.
HA_KERNEL(ha_depthwise_weight_grad, const float* grad, const float* x, float* partial, i64 blocks,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 rows = g.n * g.out_h;
  return parallel_for(blocks, 1, [&](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block)
      for (i64 row = rows * block / blocks; row < rows * (block + 1) / blocks; ++row)
        for (i64 ky = 0; ky < g.kernel_h; ++ky) {
          const i64 y = source_index<false>(row % g.out_h, ky, g.stride_h, g.pad_h, g.h);
          for (i64 kx = 0; y >= 0 && kx < g.kernel_w; ++kx) {
            i64 first = 0, last = g.out_w;
            while (first < last && source_index<false>(first, kx, g.stride_w, g.pad_w, g.w) < 0) ++first;
            while (first < last && source_index<false>(last - 1, kx, g.stride_w, g.pad_w, g.w) < 0) --last;
            if (first == last) continue;
            const float* a = grad + (row * g.out_w + first) * g.c;
            const float* b = x + ((row / g.out_h * g.h + y) * g.w + first * g.stride_w - g.pad_w + kx) * g.c;
            sum_products<true>(
                partial + ((block * g.kernel_h + ky) * g.kernel_w + kx) * g.c, g.c, last - first,
                [&](i64 p) HA_LAMBDA { return std::pair(a + p * g.c, b + p * g.stride_w * g.c); });
          }
        }
  });
}

}  // namespace ha
