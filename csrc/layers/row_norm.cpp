// LayerNorm, and GroupNorm of contiguous images, in float32. Both normalise rows that are contiguous in
// memory. `weight` and `bias` are never null. Forward sets `*done` to 0 if a row's variance is not finite.
#include "core/scratch.h"

namespace ha {
namespace {

// The most values that are summed in float32.
constexpr i64 kSpan = 4096;

// The sum of term(index, count) across [0, size). Lanes beyond `count` do not count.
template <class Term>
HA_INLINE double long_sum(i64 size, Term term) {
  Vec lanes;
  for (i64 i = 0; i < kLanes; ++i) lanes[i] = i;
  double total = 0;
  for (i64 first = 0; first < size; first += kSpan)
    total += sum_over(std::min(kSpan, size - first), [&](i64 i, i64 n) HA_LAMBDA {
      const Vec v = term(first + i, n);
      return n < kLanes ? (lanes < float(n) ? v : Vec{}) : v;
    });
  return total;
}

// Returns false if the variance is not finite. The first value is the centre of the mean's sum, so that a
// constant row has exactly that value as its mean.
HA_INLINE bool moments(const float* x, i64 size, double eps, float& mean, float& rstd) {
  const double share = 1.0 / size;
  const float first = x[0];
  const float centre =
      first + long_sum(size, [=](i64 i, i64 n) HA_LAMBDA { return load(x + i, n) - first; }) * share;
  const double squares = long_sum(size, [=](i64 i, i64 n) HA_LAMBDA {
    const Vec d = load(x + i, n) - centre;
    return d * d;
  });
  mean = centre;
  rstd = 1 / std::sqrt(float(squares * share + eps));
  return std::isfinite(squares);
}

}  // namespace

HA_KERNEL(ha_layer_norm_forward, const float* x, const float* weight, const float* bias, float* y,
          float* mean, float* rstd, i64* done, i64 rows, i64 width, double eps) {
  std::atomic<bool> is_finite{true};
  // A few rows' moments come first, so that their divisions and square roots overlap.
  const i64 batch = std::max<i64>(1, 2048 / width);
  const Status status = parallel_for(rows, row_grain(width), [=, &is_finite](i64 begin, i64 end) {
    for (i64 first = begin; first < end; first += batch) {
      const i64 last = std::min(end, first + batch);
      for (i64 row = first; row < last; ++row)
        if (!moments(x + row * width, width, eps, mean[row], rstd[row])) is_finite = false;
      for (i64 row = first; row < last; ++row) {
        const float centre = mean[row], scale = rstd[row];
        each_vector(0, width, [=](i64 i, i64 n) HA_LAMBDA {
          const Vec normed = (load(x + row * width + i, n) - centre) * scale;
          store(y + row * width + i, normed * load(weight + i, n) + load(bias + i, n), n);
        });
      }
    }
  });
  *done = is_finite;
  return status;
}

// `partial` is a zeroed [blocks, 2, width]. Each block of rows adds up its share of the gradients of the
// weight and of the bias there.
HA_KERNEL(ha_layer_norm_backward, const float* grad, const float* x, const float* weight, const float* mean,
          const float* rstd, float* dx, float* partial, i64 rows, i64 width, i64 blocks) {
  return parallel_for(blocks, 1, [=](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block) {
      float *dweight = partial + block * 2 * width, *dbias = dweight + width;
      for (i64 row = rows * block / blocks, last = rows * (block + 1) / blocks; row < last; ++row) {
        const float *gs = grad + row * width, *xs = x + row * width, centre = mean[row], scale = rstd[row];
        Vec sums{}, products{};
        each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA {
          const Vec g = load(gs + i, n), normed = (load(xs + i, n) - centre) * scale, w = load(weight + i, n);
          sums += g * w;
          products += g * w * normed;
          store(dweight + i, load(dweight + i, n) + g * normed, n);
          store(dbias + i, load(dbias + i, n) + g, n);
        });
        const float offset = sum(sums) / width, slope = sum(products) / width * scale;
        each_vector(0, width, [=](i64 i, i64 n) HA_LAMBDA {
          const Vec inner = load(gs + i, n) * load(weight + i, n) - (load(xs + i, n) - centre) * slope;
          store(dx + row * width + i, (inner - offset) * scale, n);
        });
      }
    }
  });
}

// Values are [images, channels, pixels], and a row is `group` channels of one image.
HA_KERNEL(ha_group_norm_forward, const float* x, const float* weight, const float* bias, float* y,
          float* mean, float* rstd, i64* done, i64 images, i64 channels, i64 pixels, i64 group, double eps) {
  std::atomic<bool> is_finite{true};
  const i64 size = group * pixels;
  const Status status = parallel_for(images * channels / group, row_grain(size), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      if (!moments(x + row * size, size, eps, mean[row], rstd[row])) is_finite = false;
      for (i64 plane = row * group; plane < (row + 1) * group; ++plane) {
        const float centre = mean[row], scale = rstd[row] * weight[plane % channels],
                    shift = bias[plane % channels];
        each_vector(plane * pixels, (plane + 1) * pixels, [=](i64 i, i64 n) HA_LAMBDA {
          store(y + i, (load(x + i, n) - centre) * scale + shift, n);
        });
      }
    }
  });
  *done = is_finite;
  return status;
}

// `partial` is [images, 2, channels], and gets each image's share of the gradients of the weight and the
// bias.
HA_KERNEL(ha_group_norm_backward, const float* grad, const float* x, const float* weight, const float* mean,
          const float* rstd, float* dx, float* partial, i64 images, i64 channels, i64 pixels, i64 group) {
  const i64 size = group * pixels;
  return parallel_for(images * channels / group, row_grain(size), [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float centre = mean[row], scale = rstd[row];
      double sums = 0, products = 0;
      for (i64 plane = row * group; plane < (row + 1) * group; ++plane) {
        const float *gs = grad + plane * pixels, *xs = x + plane * pixels;
        const double product = scale * long_sum(pixels, [=](i64 i, i64 n) HA_LAMBDA {
                                 return load(gs + i, n) * (load(xs + i, n) - centre);
                               });
        const double total = long_sum(pixels, [=](i64 i, i64 n) HA_LAMBDA { return load(gs + i, n); });
        const i64 c = plane % channels;
        partial[2 * (plane - c) + c] = product;
        partial[2 * (plane - c) + channels + c] = total;
        sums += weight[c] * total;
        products += weight[c] * product;
      }
      const float offset = sums / size * scale, slope = products / size * scale * scale;
      for (i64 plane = row * group; plane < (row + 1) * group; ++plane) {
        const float factor = scale * weight[plane % channels];
        each_vector(plane * pixels, (plane + 1) * pixels, [=](i64 i, i64 n) HA_LAMBDA {
          store(dx + i, load(grad + i, n) * factor - ((load(x + i, n) - centre) * slope + offset), n);
        });
      }
    }
  });
}

}  // namespace ha
