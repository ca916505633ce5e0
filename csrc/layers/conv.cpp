// Dense convolution in float32, as one GEMM for each kernel position (ky, kx). A GEMM covers only the pairs
// of an input and an output pixel that its position connects, so padding and strides cost no multiplications
// and no image is copied.
#include "layers/conv.h"

namespace ha {
namespace {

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

// A task owns some rows of the result, and some channels of one group. Backward, the source is the output's
// gradient.
template <bool kBackward>
Status correlate(const float* source, const float* weight, const float* bias, float* result,
                 const Geometry g) {
  const i64 terms = kBackward ? g.group_outputs() : g.group_inputs();
  const i64 channels = kBackward ? g.group_inputs() : g.group_outputs(), all_channels = channels * g.groups;
  const i64 rows = g.n * (kBackward ? g.h : g.out_h), row_pixels = kBackward ? g.w : g.out_w;
  const i64 k_stride = kBackward ? g.filter_size() : 1, n_stride = kBackward ? 1 : g.filter_size();
  const i64 depth = even_piece(terms, kDepth), width = even_piece(channels, kBlock / depth, kPanel);
  const i64 blocks = ceil_div(channels, width), parts = parts_for(blocks * g.groups, g.threads);
  return parallel_gemms(g.groups * parts * blocks, [&](Workspace& space, i64 task) {
    const i64 n = task % blocks * width, part = task / blocks % parts, group = task / blocks / parts;
    const i64 first = rows * part / parts, last = rows * (part + 1) / parts,
              size = std::min(width, channels - n);
    const float* filters = weight + group * g.group_outputs() * g.filter_size() + n * n_stride;
    const float* from = source + group * terms;
    float* to = result + group * channels + n;
    const auto start = [&](float* values) HA_LAMBDA {
      each_vector(0, size, [&](i64 i, i64 count) HA_LAMBDA {
        store(values + i, bias ? load(bias + group * channels + n + i, count) : Vec{}, count);
      });
    };
    // If position 0 reaches every pixel, its GEMM starts the result, which then needs no pass of its own.
    const bool covered = PixelPairs(g, 0, first, last, kBackward).count == (last - first) * row_pixels;
    for (i64 pixel = first * row_pixels; !covered && pixel < last * row_pixels; ++pixel)
      start(to + pixel * all_channels);
    for (i64 k = 0; k < terms; k += depth)
      for (i64 position = 0; position < g.positions(); ++position) {
        PixelPairs pixels(g, position, first, last, kBackward);
        if (!pixels.count) continue;
        const i64 length = std::min(depth, terms - k);
        const bool is_first = covered && !k && !position;
        pack(space.block, length, size, filters + k * k_stride + position * g.group_inputs(), k_stride,
             n_stride);
        gemm(pixels.count, space.block, length, size, !is_first || bias, [&]() HA_LAMBDA {
          const auto [in, out] = pixels.next();
          if (is_first && bias) start(to + out);
          return std::pair(from + (kBackward ? out : in) + k, to + (kBackward ? in : out));
        });
      }
  });
}

}  // namespace

// `bias` may be null.
HA_KERNEL(ha_convolution_forward, const float* x, const float* weight, const float* bias, float* y,
          const Geometry* g) {
  return correlate<false>(x, weight, bias, y, *g);
}

HA_KERNEL(ha_convolution_input_grad, const float* grad, const float* weight, float* dx, const Geometry* g) {
  return correlate<true>(grad, weight, nullptr, dx, *g);
}

// `partial` holds a weight for each split, which sums its own range of the output's rows.
HA_KERNEL(ha_convolution_weight_grad, const float* grad, const float* x, float* partial, i64 splits,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 inputs = g.group_inputs(), outputs = g.group_outputs(), rows = g.n * g.out_h;
  const i64 width = even_piece(inputs, kBlock / kStripDepth, kPanel), blocks = ceil_div(inputs, width);
  const i64 matrices = splits * g.groups * g.positions(), parts = parts_for(matrices * blocks, g.threads);
  const i64 height = ceil_div(outputs, parts * kRows) * kRows;
  return parallel_gemms(matrices * blocks * parts, [&](Workspace& space, i64 task) {
    const i64 m = task % parts * height, n = task / parts % blocks * width, matrix = task / parts / blocks;
    const i64 position = matrix % g.positions(), group = matrix / g.positions() % g.groups;
    const i64 split = matrix / g.positions() / g.groups, filter = group * outputs + m;
    if (m >= outputs) return;
    float* to = partial + (split * g.out_c + filter) * g.filter_size() + position * inputs + n;
    PixelPairs pixels(g, position, rows * split / splits, rows * (split + 1) / splits, false);
    sum_outer_products(space, pixels.count, std::min(height, outputs - m), std::min(width, inputs - n), false,
                       to, g.filter_size(), [&]() HA_LAMBDA {
                         const auto [in, out] = pixels.next();
                         return Term{grad + out + filter, x + in + group * inputs + n};
                       });
  });
}

}  // namespace ha
