// Depthwise convolution in float32. Images are [N, H, W, C] and the weight is [kernel positions, C].
//
// A block of neighbouring pixels stays in registers while the kernel's rows slide over it, so that each value
// is loaded once for all the kernel positions of a row.
#include "core/scratch.h"

namespace ha {
namespace {

// Mirrors `Depthwise.MAX_POSITIONS` in hyperacc/ops/layers/conv/kernels.py.
constexpr i64 kMaxPositions = 121;

// Filled by `Depthwise` in the same file.
struct Geometry {
  i64 n, c, h, w, out_h, out_w, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
};

// One row of an image whose pixels are matched with windows of the source: its pixel i with the source's
// columns `column + i stride` and following, in each of the source's `lines`.
struct Row {
  struct Line {
    const float* source;
    i64 weight;  // the offset of the window's first weight
  };
  Line lines[kMaxPositions];
  i64 line_count, column, stride, taps, source_width;
  // From one weight of a window to the next, and from one of the row's pixels to the next.
  i64 weight_step, pixel_step;
  i64 pixels, channels;
  const float* zeros;  // stands for the padding
};

// Calls body(first pixel, parts, sources, weights) for each block of the row. A part is kTaps neighbouring
// weights of one line, and `sources[part]` are the source's pixels that they meet in the block.
template <i64 kTaps, i64 kStride, i64 kBlock, class Body>
HA_INLINE void each_block(const Row& row, Body body) {
  constexpr i64 kReach = (kBlock - 1) * kStride + kTaps;
  const i64 step = kTaps == 1 ? row.stride : 1;
  const float* sources[kMaxPositions / kTaps][kReach];
  i64 weights[kMaxPositions / kTaps];
  for (i64 first = 0; first < row.pixels; first += kBlock) {
    i64 parts = 0;
    for (i64 tap = 0; tap < row.taps; tap += kTaps)
      for (i64 line = 0; line < row.line_count; ++line, ++parts) {
        weights[parts] = row.lines[line].weight + tap * row.weight_step;
        const i64 left = row.column + first * row.stride + tap;
        const float* source = row.lines[line].source;
        if (left >= 0 && left + (kReach - 1) * step < row.source_width)
          for (i64 j = 0; j < kReach; ++j) sources[parts][j] = source + (left + j * step) * row.channels;
        else
          for (i64 j = 0; j < kReach; ++j) {
            const i64 x = left + j * step;
            sources[parts][j] =
                uint64_t(x) < uint64_t(row.source_width) ? source + x * row.channels : row.zeros;
          }
      }
    body(first, parts, sources, weights);
  }
}

// Calls pair(pixel of the block, tap, the source's value) for every product of one part.
template <i64 kTaps, i64 kStride, i64 kBlock, class Pair>
HA_INLINE void each_product(const float* const* sources, i64 c, i64 n, Pair pair) {
#pragma GCC unroll 32
  for (i64 j = 0; j < (kBlock - 1) * kStride + kTaps; ++j) {
    const Vec value = load(sources[j] + c, n);
#pragma GCC unroll 8
    for (i64 tap = 0; tap < kTaps; ++tap)
      if (j >= tap && (j - tap) % kStride == 0 && (j - tap) / kStride < kBlock)
        pair((j - tap) / kStride, tap, value);
  }
}

struct Correlate {
  const float *weight, *bias;
  float* result;

  template <i64 kTaps, i64 kStride, i64 kBlock>
  __attribute__((noinline)) void run(const Row& row) const {
    const i64 weight_step = row.weight_step, pixel_step = row.pixel_step;
    each_block<kTaps, kStride, kBlock>(
        row, [&](i64 first, i64 parts, auto sources, const i64* weights) HA_LAMBDA {
          const i64 count = row.pixels - first;
          float* to = result + first * pixel_step;
          each_vector(0, row.channels, [=](i64 c, i64 n) HA_LAMBDA {
            Vec sums[kBlock], w[kTaps];
            for (Vec& sum : sums) sum = load(bias + c, n);
            for (i64 part = 0; part < parts; ++part) {
              for (i64 tap = 0; tap < kTaps; ++tap)
                w[tap] = load(weight + weights[part] + tap * weight_step + c, n);
              each_product<kTaps, kStride, kBlock>(
                  sources[part], c, n, [&](i64 i, i64 tap, Vec v) HA_LAMBDA { sums[i] += v * w[tap]; });
            }
#pragma GCC unroll 8
            for (i64 i = 0; i < kBlock; ++i)
              if (i < count) store(to + i * pixel_step + c, sums[i], n);
          });
        });
  }
};

struct AddWeightGrad {
  const float* grad;
  float* dweight;

  template <i64 kTaps, i64 kStride, i64 kBlock>
  __attribute__((noinline)) void run(const Row& row) const {
    const i64 channels = row.channels;
    each_block<kTaps, kStride, kBlock>(
        row, [&](i64 first, i64 parts, auto sources, const i64* weights) HA_LAMBDA {
          const i64 count = row.pixels - first;
          const float* from = grad + first * channels;
          each_vector(0, channels, [=](i64 c, i64 n) HA_LAMBDA {
            Vec grads[kBlock];
#pragma GCC unroll 8
            for (i64 i = 0; i < kBlock; ++i) grads[i] = i < count ? load(from + i * channels + c, n) : Vec{};
            for (i64 part = 0; part < parts; ++part) {
              float* to = dweight + weights[part] + c;
              Vec sums[kTaps] = {};
              each_product<kTaps, kStride, kBlock>(
                  sources[part], c, n, [&](i64 i, i64 tap, Vec v) HA_LAMBDA { sums[tap] += v * grads[i]; });
              for (i64 tap = 0; tap < kTaps; ++tap)
                store(to + tap * channels, load(to + tap * channels, n) + sums[tap], n);
            }
          });
        });
  }
};

template <i64 kTaps, i64 kStride, class Work>
bool run_if_matching(const Row& row, const Work& work) {
  if (kTaps > 1 && (row.taps != kTaps || row.stride != kStride)) return false;
  if (row.pixels <= 4) work.template run<kTaps, kStride, 4>(row);
  else work.template run<kTaps, kStride, 8>(row);
  return true;
}

// The common windows have code of their own. Any other is taken one weight at a time.
template <class Work>
bool run(const Row& row, const Work& work) {
  return run_if_matching<3, 1>(row, work) || run_if_matching<5, 1>(row, work) ||
         run_if_matching<7, 1>(row, work) || run_if_matching<2, 1>(row, work) ||
         run_if_matching<3, 2>(row, work) || run_if_matching<5, 2>(row, work) ||
         run_if_matching<1, 1>(row, work);
}

// Matches one row of the output, counted across all images, with its windows of the input.
void describe_output_row(Row& row, i64 index, const float* x, const float* zeros, const Geometry& g) {
  row.line_count = 0;
  for (i64 ky = 0, y = index % g.out_h * g.stride_h - g.pad_h; ky < g.kernel_h; ++ky, ++y)
    if (y >= 0 && y < g.h)
      row.lines[row.line_count++] = {x + (index / g.out_h * g.h + y) * g.w * g.c, ky * g.kernel_w * g.c};
  row.column = -g.pad_w, row.stride = g.stride_w, row.taps = g.kernel_w, row.source_width = g.w;
  row.weight_step = row.pixel_step = row.channels = g.c, row.pixels = g.out_w, row.zeros = zeros;
}

// Matches the input's pixels `phase`, `phase + stride`, ... of one row with their windows of the output. They
// all meet the same weights: every stride-th of a kernel's row, from right to left.
void describe_input_row(Row& row, i64 index, i64 phase, const float* grad, const float* zeros,
                        const Geometry& g) {
  const i64 lowest = (phase + g.pad_w) % g.stride_w;
  row.taps = (g.kernel_w - lowest + g.stride_w - 1) / g.stride_w;
  const i64 highest = lowest + (row.taps - 1) * g.stride_w, y = index % g.h + g.pad_h;
  row.line_count = 0;
  for (i64 ky = y % g.stride_h, from = y / g.stride_h; ky < g.kernel_h && from >= 0; ky += g.stride_h, --from)
    if (from < g.out_h)
      row.lines[row.line_count++] = {grad + (index / g.h * g.out_h + from) * g.out_w * g.c,
                                     (ky * g.kernel_w + highest) * g.c};
  row.column = (phase + g.pad_w) / g.stride_w - (row.taps - 1), row.stride = 1, row.source_width = g.out_w;
  row.pixel_step = g.stride_w * g.c, row.weight_step = -row.pixel_step, row.channels = g.c;
  row.pixels = (g.w - phase + g.stride_w - 1) / g.stride_w, row.zeros = zeros;
}

// Calls body(row, zeros, index) for each index.
template <class Body>
Status in_parallel(i64 count, i64 grain, const Geometry& g, Body body) {
  if (g.kernel_h * g.kernel_w > kMaxPositions) return kUnsupported;
  const Scratch<float> zeros(g.c);
  if (!zeros) return kNoMemory;
  return parallel_for(count, grain, [&](i64 begin, i64 end) {
    Row row;
    for (i64 index = begin; index < end; ++index) body(row, zeros, index);
  });
}

}  // namespace

// `bias` may be null.
HA_KERNEL(ha_depthwise_forward, const float* x, const float* weight, const float* bias, float* y,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  return in_parallel(g.n * g.out_h, row_grain(g.out_w * g.c), g,
                     [&](Row& row, const float* zeros, i64 index) {
                       describe_output_row(row, index, x, zeros, g);
                       run(row, Correlate{weight, bias ? bias : zeros, y + index * g.out_w * g.c});
                     });
}

HA_KERNEL(ha_depthwise_input_grad, const float* grad, const float* weight, float* dx,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  return in_parallel(g.n * g.h, row_grain(g.w * g.c), g, [&](Row& row, const float* zeros, i64 index) {
    for (i64 phase = 0; phase < std::min(g.stride_w, g.w); ++phase) {
      describe_input_row(row, index, phase, grad, zeros, g);
      run(row, Correlate{weight, zeros, dx + (index * g.w + phase) * g.c});
    }
  });
}

// `partial` is [blocks, kernel positions, C]. Each block of the output's rows sums into its own part.
HA_KERNEL(ha_depthwise_weight_grad, const float* grad, const float* x, float* partial, i64 blocks,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 rows = g.n * g.out_h, size = g.kernel_h * g.kernel_w * g.c;
  return in_parallel(blocks, 1, g, [&](Row& row, const float* zeros, i64 block) {
    std::fill_n(partial + block * size, size, 0.0f);
    for (i64 index = rows * block / blocks; index < rows * (block + 1) / blocks; ++index) {
      describe_output_row(row, index, x, zeros, g);
      run(row, AddWeightGrad{grad + index * g.out_w * g.c, partial + block * size});
    }
  });
}

}  // namespace ha
