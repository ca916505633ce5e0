// Dense convolution in float32, as one matrix product for each tap of the kernel. A product covers only the
// pixels that its tap links, so padding and strides cost no multiplications and no image is copied.
// Images are [N, H, W, C], and the weight is [outputs, inputs, taps].
#include "layers/gemm.h"

namespace ha {
namespace {

// Mirrors `_geometry` in hyperacc/ops/layers/conv/direct.py.
struct Geometry {
  i64 n, c, h, w, out_c, out_h, out_w, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, threads;

  i64 taps() const { return kernel_h * kernel_w; }
};

// Walks through the pairs of an input and an output pixel that one tap links.
class Links {
 public:
  // Takes the rows [first, last) of all images together: the output's rows, or with `of_input` the input's.
  Links(const Geometry& g, i64 tap, i64 first, i64 last, bool of_input)
      : g_(g), dy_(tap / g.kernel_w - g.pad_h), dx_(tap % g.kernel_w - g.pad_w) {
    top_ = before(0, dy_, g.stride_h, g.out_h), bottom_ = before(g.h, dy_, g.stride_h, g.out_h);
    x_ = left_ = before(0, dx_, g.stride_w, g.out_w), right_ = before(g.w, dx_, g.stride_w, g.out_w);
    const auto lines_before = [&](i64 row) {
      const i64 h = of_input ? g.h : g.out_h, y = of_input ? before(row % h, dy_, g.stride_h, g.out_h) : row % h;
      return row / h * (bottom_ - top_) + std::clamp(y, top_, bottom_) - top_;
    };
    const i64 start = lines_before(first);
    count = (lines_before(last) - start) * (right_ - left_);
    if (count) image_ = start / (bottom_ - top_), y_ = top_ + start % (bottom_ - top_);
  }

  // The next pair, as offsets into the input and the output.
  HA_INLINE std::pair<i64, i64> next() {
    const i64 in = (image_ * g_.h + y_ * g_.stride_h + dy_) * g_.w + x_ * g_.stride_w + dx_;
    const i64 out = (image_ * g_.out_h + y_) * g_.out_w + x_;
    if (++x_ == right_) {
      x_ = left_;
      if (++y_ == bottom_) y_ = top_, ++image_;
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
  const i64 terms = kBackward ? g.out_c : g.c, channels = kBackward ? g.c : g.out_c, taps = g.taps();
  const i64 rows = g.n * (kBackward ? g.h : g.out_h), row_pixels = kBackward ? g.w : g.out_w;
  const i64 k_stride = kBackward ? g.c * taps : taps, n_stride = kBackward ? taps : g.c * taps;
  const i64 depth = even_piece(terms, kDepth), width = even_piece(channels, kBlock / depth, kPanel);
  const i64 blocks = ceil_div(channels, width), parts = parts_for(blocks, g.threads);
  return parallel_products(blocks * parts, [&](Workspace& space, i64 task) {
    const i64 first = rows * (task / blocks) / parts, last = rows * (task / blocks + 1) / parts;
    const i64 n = task % blocks * width, size = std::min(width, channels - n);
    const bool covered = Links(g, 0, first, last, kBackward).count == (last - first) * row_pixels;
    for (i64 pixel = first * row_pixels; !covered && pixel < last * row_pixels; ++pixel)
      std::fill_n(result + pixel * channels + n, size, 0.0f);
    for (i64 k = 0; k < terms; k += depth)
      for (i64 tap = 0; tap < taps; ++tap) {
        Links links(g, tap, first, last, kBackward);
        if (!links.count) continue;
        const i64 length = std::min(depth, terms - k);
        pack(space.block, length, size, weight + k * k_stride + n * n_stride + tap, k_stride, n_stride);
        multiply(links.count, space.block, length, size, k || tap || !covered, [&]() HA_LAMBDA {
          const auto [in, out] = links.next();
          return std::pair(source + (kBackward ? out : in) + k, result + (kBackward ? in : out) + n);
        });
      }
  });
}

}  // namespace

HA_EXPORT int ha_convolution_forward(const float* x, const float* weight, float* y, const Geometry* g) {
  return correlate<false>(x, weight, y, *g);
}

HA_EXPORT int ha_convolution_input_grad(const float* grad, const float* weight, float* dx, const Geometry* g) {
  return correlate<true>(grad, weight, dx, *g);
}

// `partial` is [shares, taps, outputs, inputs]. Each share of the output's rows sums into its own part.
HA_EXPORT int ha_convolution_weight_grad(const float* grad, const float* x, float* partial, i64 shares,
                                         const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 rows = g.n * g.out_h, width = even_piece(g.c, kBlock / kStripDepth, kPanel), blocks = ceil_div(g.c, width);
  const i64 matrices = shares * g.taps(), parts = parts_for(matrices * blocks, g.threads);
  const i64 height = ceil_div(g.out_c, parts * kRows) * kRows;
  return parallel_products(matrices * blocks * parts, [&](Workspace& space, i64 task) {
    const i64 m = task % parts * height, n = task / parts % blocks * width, matrix = task / parts / blocks;
    const i64 count = std::min(height, g.out_c - m), size = std::min(width, g.c - n), share = matrix / g.taps();
    if (count <= 0) return;
    float* to = partial + (matrix * g.out_c + m) * g.c + n;
    Links links(g, matrix % g.taps(), rows * share / shares, rows * (share + 1) / shares, false);
    for (i64 r = 0; !links.count && r < count; ++r) std::fill_n(to + r * g.c, size, 0.0f);
    for (i64 k = 0, length; k < links.count; k += length) {
      length = even_piece(links.count - k, kStripDepth);
      std::pair<i64, i64> pairs[kStripDepth];
      for (i64 i = 0; i < length; ++i) pairs[i] = links.next();
      pack_rows(space.block, length, size, [&](i64 i) HA_LAMBDA { return x + pairs[i].first + n; });
      multiply_transposed(space, count, length, size, k > 0, to, g.c,
                          [&](i64 i) HA_LAMBDA { return grad + pairs[i].second + m; });
    }
  });
}

// Sums `partial` over its shares into the weight's own order.
HA_EXPORT int ha_convolution_collect(const float* partial, float* dweight, i64 shares, const Geometry* g) {
  const i64 taps = g->taps(), size = g->out_c * g->c;
  return parallel_spans(1, size, [=](i64, i64 begin, i64 end) {
    each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
      for (i64 tap = 0; tap < taps; ++tap) {
        Vec total{};
        for (i64 share = 0; share < shares; ++share) total += load(partial + (share * taps + tap) * size + i, n);
        if (taps == 1) store(dweight + i, total, n);
        else for (i64 lane = 0; lane < n; ++lane) dweight[(i + lane) * taps + tap] = total[lane];
      }
    });
  });
}

}  // namespace ha
