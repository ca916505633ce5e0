// Dense convolution in float32, as one GEMM for each kernel position (ky, kx). A GEMM covers only the pairs
// of an input and an output pixel that its position connects, so padding and strides cost no multiplications
// and no image is copied.
// Images are [N, H, W, C], and the weight is [outputs, inputs, kernel positions].
#include "layers/gemm.h"

namespace ha {
namespace {

// Filled by `Direct` in hyperacc/ops/layers/conv/kernels.py.
struct Geometry {
  i64 n, c, h, w, out_c, out_h, out_w, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, threads;

  i64 positions() const { return kernel_h * kernel_w; }
};

// Walks through the pairs of an input and an output pixel that one kernel position connects.
class PixelPairs {
 public:
  // Takes the rows [first, last) of all images together: the output's rows, or with `of_input` the input's.
  PixelPairs(const Geometry& g, i64 position, i64 first, i64 last, bool of_input)
      : g_(g), dy_(position / g.kernel_w - g.pad_h), dx_(position % g.kernel_w - g.pad_w) {
    top_ = before(0, dy_, g.stride_h, g.out_h);
    bottom_ = before(g.h, dy_, g.stride_h, g.out_h);
    x_ = left_ = before(0, dx_, g.stride_w, g.out_w);
    right_ = before(g.w, dx_, g.stride_w, g.out_w);
    const auto lines_before = [&](i64 row) {
      const i64 h = of_input ? g.h : g.out_h;
      const i64 y = of_input ? before(row % h, dy_, g.stride_h, g.out_h) : row % h;
      return row / h * (bottom_ - top_) + std::clamp(y, top_, bottom_) - top_;
    };
    const i64 start = lines_before(first);
    count = (lines_before(last) - start) * (right_ - left_);
    if (count) {
      image_ = start / (bottom_ - top_);
      y_ = top_ + start % (bottom_ - top_);
    }
  }

  // The next pair, as offsets into the input and the output.
  HA_INLINE std::pair<i64, i64> next() {
    const i64 in = (image_ * g_.h + y_ * g_.stride_h + dy_) * g_.w + x_ * g_.stride_w + dx_;
    const i64 out = (image_ * g_.out_h + y_) * g_.out_w + x_;
    if (++x_ == right_) {
      x_ = left_;
      if (++y_ == bottom_) {
        y_ = top_;
        ++image_;
      }
    }
    return {in * g_.c, out * g_.out_c};
  }

  i64 count;

 private:
  // How many of `size` output positions read the input before `limit`.
  static i64 before(i64 limit, i64 offset, i64 stride, i64 size) {
    return std::min(size, ceil_div(std::max<i64>(limit - offset, 0), stride));
  }

  const Geometry& g_;
  i64 dy_, dx_, top_, bottom_, left_, right_, image_ = 0, y_ = 0, x_;
};

// A task owns some rows and some channels of the result. Backward, the source is the output's gradient.
template <bool kBackward>
Status correlate(const float* source, const float* weight, float* result, const Geometry g) {
  const i64 terms = kBackward ? g.out_c : g.c, channels = kBackward ? g.c : g.out_c;
  const i64 positions = g.positions();
  const i64 rows = g.n * (kBackward ? g.h : g.out_h), row_pixels = kBackward ? g.w : g.out_w;
  const i64 k_stride = kBackward ? g.c * positions : positions;
  const i64 n_stride = kBackward ? positions : g.c * positions;
  const i64 depth = even_piece(terms, kDepth), width = even_piece(channels, kBlock / depth, kPanel);
  const i64 blocks = ceil_div(channels, width), parts = parts_for(blocks, g.threads);
  return parallel_gemms(blocks * parts, [&](Workspace& space, i64 task) {
    const i64 first = rows * (task / blocks) / parts, last = rows * (task / blocks + 1) / parts;
    const i64 n = task % blocks * width, size = std::min(width, channels - n);
    // If position 0 reaches every pixel, its GEMM overwrites the result, which then needs no zeros.
    const bool covered = PixelPairs(g, 0, first, last, kBackward).count == (last - first) * row_pixels;
    for (i64 pixel = first * row_pixels; !covered && pixel < last * row_pixels; ++pixel)
      std::fill_n(result + pixel * channels + n, size, 0.0f);
    for (i64 k = 0; k < terms; k += depth)
      for (i64 position = 0; position < positions; ++position) {
        PixelPairs pixels(g, position, first, last, kBackward);
        if (!pixels.count) continue;
        const i64 length = std::min(depth, terms - k);
        pack(space.block, length, size, weight + k * k_stride + n * n_stride + position, k_stride, n_stride);
        gemm(pixels.count, space.block, length, size, k || position || !covered, [&]() HA_LAMBDA {
          const auto [in, out] = pixels.next();
          return std::pair(source + (kBackward ? out : in) + k, result + (kBackward ? in : out) + n);
        });
      }
  });
}

}  // namespace

HA_KERNEL(ha_convolution_forward, const float* x, const float* weight, float* y, const Geometry* g) {
  return correlate<false>(x, weight, y, *g);
}

HA_KERNEL(ha_convolution_input_grad, const float* grad, const float* weight, float* dx, const Geometry* g) {
  return correlate<true>(grad, weight, dx, *g);
}

// `partial` is [splits, kernel positions, outputs, inputs]. Each split sums its own range of the output's
// rows.
HA_KERNEL(ha_convolution_weight_grad, const float* grad, const float* x, float* partial, i64 splits,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 rows = g.n * g.out_h, width = even_piece(g.c, kBlock / kStripDepth, kPanel);
  const i64 blocks = ceil_div(g.c, width);
  const i64 matrices = splits * g.positions(), parts = parts_for(matrices * blocks, g.threads);
  const i64 height = ceil_div(g.out_c, parts * kRows) * kRows;
  return parallel_gemms(matrices * blocks * parts, [&](Workspace& space, i64 task) {
    const i64 m = task % parts * height, n = task / parts % blocks * width, matrix = task / parts / blocks;
    const i64 count = std::min(height, g.out_c - m), size = std::min(width, g.c - n);
    const i64 split = matrix / g.positions();
    if (count <= 0) return;
    float* to = partial + (matrix * g.out_c + m) * g.c + n;
    PixelPairs pixels(g, matrix % g.positions(), rows * split / splits, rows * (split + 1) / splits, false);
    for (i64 r = 0; !pixels.count && r < count; ++r) std::fill_n(to + r * g.c, size, 0.0f);
    for (i64 k = 0, length; k < pixels.count; k += length) {
      length = even_piece(pixels.count - k, kStripDepth);
      std::pair<i64, i64> pairs[kStripDepth];
      for (i64 i = 0; i < length; ++i) pairs[i] = pixels.next();
      pack_rows(space.block, length, size, [&](i64 i) HA_LAMBDA { return x + pairs[i].first + n; });
      gemm_transposed(space, count, length, size, k > 0, to, g.c,
                      [&](i64 i) HA_LAMBDA { return grad + pairs[i].second + m; });
    }
  });
}

// Sums `partial` over its splits into the weight's own order.
HA_KERNEL(ha_convolution_sum_splits, const float* partial, float* dweight, i64 splits, const Geometry* g) {
  const i64 positions = g->positions(), size = g->out_c * g->c;
  return parallel_spans(1, size, [=](i64, i64 begin, i64 end) {
    each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
      for (i64 position = 0; position < positions; ++position) {
        Vec total{};
        for (i64 split = 0; split < splits; ++split)
          total += load(partial + (split * positions + position) * size + i, n);
        if (positions == 1) store(dweight + i, total, n);
        else
          for (i64 lane = 0; lane < n; ++lane) dweight[(i + lane) * positions + position] = total[lane];
      }
    });
  });
}

}  // namespace ha
