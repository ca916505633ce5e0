// The 36 GEMMs between the tile transforms of winograd.cpp. The transformed filters G g G' are four
// times the weight, and on small images moving them costs more than multiplying by them. So they are made one
// block at a time, in cache, and their gradient is folded back in the same way.
#include "layers/gemm.h"

namespace ha {
namespace {

// Row p is (1, p, p^2) over the product of p's distances to the other points. Infinity comes last.
constexpr float kG[6][3] = {{1, 0, 0},
                            {1.0f / 3, 1.0f / 3, 1.0f / 3},
                            {-1.0f / 3, 1.0f / 3, -1.0f / 3},
                            {-16.0f / 15, -8.0f / 15, -4.0f / 15},
                            {1.0f / 15, -2.0f / 15, 4.0f / 15},
                            {0, 0, 1}};

// Filled by `_sizes` in hyperacc/ops/layers/conv/winograd.py. The planes are the first strides of the input's
// and of the output's tiles.
struct Sizes {
  i64 tiles, inputs, outputs, input_plane, output_plane, threads;
};

// The filters in one block.
constexpr i64 kFilters = 8192;
static_assert(kFilters / kStrip * kStripDepth <= kBlock);

// A block's filters: the 3x3 weights g as [filters / kLanes, 9 kernel positions, kLanes], and the six values
// of one row of G g G'. The extra line keeps those planes out of one another's cache sets.
struct Filters {
  float weights[9 * kFilters], planes[6][kFilters + kLine];

  float& weight_at(i64 filter, i64 position) {
    return weights[(filter / kLanes * 9 + position) * kLanes + filter % kLanes];
  }
};

struct FilterSpace : Workspace, Filters {};

// Makes one row of G g G' from the weights.
inline void transform_filters(Filters& block, i64 filters, i64 row) {
  const float g[3] = {kG[row][0], kG[row][1], kG[row][2]};
  for (i64 i = 0; i < filters; i += kLanes) {
    const float* w = block.weights + 9 * i;
    Vec line[3];
    for (i64 x = 0; x < 3; ++x)
      line[x] =
          g[0] * load(w + x * kLanes) + g[1] * load(w + (3 + x) * kLanes) + g[2] * load(w + (6 + x) * kLanes);
    store(block.planes[0] + i, line[0]);
    for (i64 p = 1; p < 5; ++p)
      store(block.planes[p] + i, kG[p][0] * line[0] + kG[p][1] * line[1] + kG[p][2] * line[2]);
    store(block.planes[5] + i, line[2]);
  }
}

// The adjoint, which adds one row's share to the weights. Row 0 starts them.
inline void fold_filters(Filters& block, i64 filters, i64 row) {
  const float g[3] = {kG[row][0], kG[row][1], kG[row][2]};
  for (i64 i = 0; i < filters; i += kLanes) {
    float* w = block.weights + 9 * i;
    Vec line[3] = {load(block.planes[0] + i), Vec{}, load(block.planes[5] + i)};
    for (i64 p = 1; p < 5; ++p)
      for (i64 x = 0; x < 3; ++x) line[x] += kG[p][x] * load(block.planes[p] + i);
    for (i64 y = 0; y < 3; ++y)
      for (i64 x = 0; x < 3; ++x, w += kLanes) store(w, g[y] * line[x] + (row ? load(w) : Vec{}));
  }
}

// Writes a vector for each of the nine kernel positions of `count` filters that lie `stride` apart. Other
// lanes are zero.
HA_INLINE void gather_filters(const float* from, i64 stride, i64 count, float* to) {
  i64 done = 0;
  if (count == kLanes) {
    constexpr i64 kPositions = std::min<i64>(kLanes, 9);
    Vec square[kLanes];
    for (i64 i = 0; i < kLanes; ++i) square[i] = load(from + i * stride, kPositions);
    transpose(square);
    for (; done < kPositions; ++done) store(to + done * kLanes, square[done]);
  }
  for (i64 position = done; position < 9; ++position)
    for (i64 i = 0; i < kLanes; ++i) to[position * kLanes + i] = i < count ? from[i * stride + position] : 0;
}

// The reverse, for neighbouring filters.
HA_INLINE void scatter_filters(const float* from, i64 count, float* to) {
  i64 done = 0;
  if (count == kLanes) {
    constexpr i64 kPositions = std::min<i64>(kLanes, 9);
    Vec square[kLanes] = {};
    for (; done < kPositions; ++done) square[done] = load(from + done * kLanes);
    transpose(square);
    // Each whole vector's excess is overwritten by the next filter.
    for (i64 i = 0; i < kLanes; ++i) store(to + i * 9, square[i], i < kLanes - 1 ? kLanes : kPositions);
  }
  for (i64 position = done; position < 9; ++position)
    for (i64 i = 0; i < count; ++i) to[i * 9 + position] = from[position * kLanes + i];
}

}  // namespace

// The output's tiles from the input's or, with `back`, the reverse for their gradients.
HA_KERNEL(ha_winograd_gemm, const float* source, const float* weight, float* result, i64 back,
          const Sizes* sizes) {
  const Sizes s = *sizes;
  const i64 terms = back ? s.outputs : s.inputs, channels = back ? s.inputs : s.outputs;
  const i64 source_plane = back ? s.output_plane : s.input_plane;
  const i64 result_plane = back ? s.input_plane : s.output_plane;
  const i64 k_stride = back ? 9 * s.inputs : 9, n_stride = back ? 9 : 9 * s.inputs;
  const i64 depth = even_piece(terms, std::min<i64>(128, kFilters / kPanel));
  const i64 width = even_piece(channels, kFilters / depth, kPanel);
  const i64 blocks = ceil_div(channels, width), parts = parts_for(blocks, s.threads);
  return parallel_gemms<FilterSpace>(blocks * parts, [&](FilterSpace& space, i64 task) {
    const i64 first = s.tiles * (task / blocks) / parts, last = s.tiles * (task / blocks + 1) / parts;
    const i64 n = task % blocks * width, size = std::min(width, channels - n);
    const i64 padded = ceil_div(size, kPanel) * kPanel;
    for (i64 k = 0; k < terms && first < last; k += depth) {
      const i64 length = std::min(depth, terms - k);
      for (i64 column = 0; column < padded; column += kLanes)
        for (i64 row = 0; row < length; ++row) {
          float* to = &space.weight_at(column / kPanel * kPanel * length + row * kPanel + column % kPanel, 0);
          const float* from = weight + (k + row) * k_stride + (n + column) * n_stride;
          gather_filters(from, n_stride, std::clamp<i64>(size - column, 0, kLanes), to);
          for (i64 i = 0; i < kLanes; ++i)
            __builtin_prefetch(from + i * n_stride + (back ? 2 : 16) * k_stride);
        }
      for (i64 plane = 0; plane < 36; ++plane) {
        if (plane % 6 == 0) transform_filters(space, length * padded, plane / 6);
        i64 tile = first - 1;
        gemm(last - first, space.planes[plane % 6], length, size, k > 0, [&]() HA_LAMBDA {
          ++tile;
          return std::pair(source + plane * source_plane + tile * terms + k,
                           result + plane * result_plane + tile * channels + n);
        });
      }
    }
  });
}

// The weight's gradient, from the tiles of the output's gradient and of the input.
HA_KERNEL(ha_winograd_weight_grad, const float* grad, const float* x, float* dweight, const Sizes* sizes) {
  const Sizes s = *sizes;
  const i64 width = even_piece(s.inputs, kFilters / kStrip, kPanel), blocks = ceil_div(s.inputs, width);
  i64 strips = ceil_div(s.outputs, kFilters / width / kRows * kRows);
  while (strips * blocks % s.threads && strips * blocks < 8 * s.threads) ++strips;
  const i64 height = ceil_div(s.outputs, strips * kRows) * kRows;
  return parallel_gemms<FilterSpace>(strips * blocks, [&](FilterSpace& space, i64 task) {
    const i64 m = task % strips * height, count = std::min(height, s.outputs - m);
    const i64 n = task / strips * width, size = std::min(width, s.inputs - n);
    if (count <= 0) return;
    const i64 padded = ceil_div(size, kLanes) * kLanes;
    for (i64 p = 0; padded > size && p < 6; ++p) std::fill_n(space.planes[p], count * padded, 0.0f);
    for (i64 plane = 0; plane < 36; ++plane) {
      const float *a = grad + plane * s.output_plane + m, *b = x + plane * s.input_plane + n;
      i64 tile = -1;
      sum_outer_products(space, s.tiles, count, size, false, space.planes[plane % 6], padded,
                         [&]() HA_LAMBDA {
                           ++tile;
                           return Term{a + tile * s.outputs, b + tile * s.inputs};
                         });
      if (plane % 6 == 5) fold_filters(space, count * padded, plane / 6);
    }
    for (i64 row = 0; row < count; ++row)
      for (i64 column = 0; column < size; column += kLanes)
        scatter_filters(&space.weight_at(row * padded + column, 0), std::min(kLanes, size - column),
                        dweight + ((m + row) * s.inputs + n + column) * 9);
  });
}

}  // namespace ha
