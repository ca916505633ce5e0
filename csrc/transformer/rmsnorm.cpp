// y = scale * round(n), n = x * rstd, rstd = (mean(x^2) + eps)^-1/2, for each row of x [rows, width].
// `scale` is float32 [width]. `round` goes through the type that the model's own norm rounds n to.
#include "core/common.h"

namespace ha {
namespace {

template <class X, class Y, class Round>
void forward_row(const X* x, const float* scale, Y* y, float* rstd, i64 width, float eps) {
  const float squares = sum_over(width, [&](i64 i, i64 n) HA_LAMBDA {
    const Vec v = load(x + i, n);
    return v * v;
  });
  const float r = *rstd = 1.0f / std::sqrt(squares / width + eps);
  each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA {
    store(y + i, load(scale + i, n) * round_to<Round>(load(x + i, n) * r), n);
  });
}

// With h = grad * scale: dx = rstd * (h - n * mean(h * n)), and dscale gains grad * round(n).
template <class X, class Y, class Round>
void backward_row(const Y* grad, const X* x, const float* scale, float r, X* dx, float* dscale, i64 width) {
  const float total = sum_over(width, [&](i64 i, i64 n) HA_LAMBDA {
    const Vec g = load(grad + i, n), normed = load(x + i, n) * r;
    if (dscale) store(dscale + i, load(dscale + i, n) + g * round_to<Round>(normed), n);
    return g * load(scale + i, n) * normed;
  });
  const float mean = total / width;
  each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA {
    store(dx + i, (load(grad + i, n) * load(scale + i, n) - load(x + i, n) * r * mean) * r, n);
  });
}

template <class Body>
Status with_dtypes(i64 x_dtype, i64 y_dtype, i64 round_dtype, Body body) {
  return with_dtype(x_dtype, [&](auto x) {
    return with_dtype(y_dtype, [&](auto y) {
      if (round_dtype == kFloat32) return body(x, y, float{});
      if (round_dtype == x_dtype) return body(x, y, x);
      return round_dtype == y_dtype ? body(x, y, y) : kBadDtype;
    });
  });
}

}  // namespace

HA_KERNEL(ha_rms_norm_forward, const void* x, const float* scale, void* y, float* rstd, i64 rows, i64 width,
          double eps, i64 x_dtype, i64 y_dtype, i64 round_dtype) {
  return with_dtypes(x_dtype, y_dtype, round_dtype, [&](auto xt, auto yt, auto rt) {
    using X = decltype(xt);
    using Y = decltype(yt);
    return parallel_for(rows, row_grain(width), [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row)
        forward_row<X, Y, decltype(rt)>(static_cast<const X*>(x) + row * width, scale,
                                        static_cast<Y*>(y) + row * width, rstd + row, width, eps);
    });
  });
}

// `partial` is float32 [blocks, width], or null. Each block of rows sums into its own line, so the
// weight's gradient does not depend on the number of threads.
HA_KERNEL(ha_rms_norm_backward, const void* grad, const void* x, const float* scale, const float* rstd,
          void* dx, float* partial, i64 rows, i64 width, i64 blocks, i64 x_dtype, i64 y_dtype,
          i64 round_dtype) {
  return with_dtypes(x_dtype, y_dtype, round_dtype, [&](auto xt, auto yt, auto rt) {
    using X = decltype(xt);
    using Y = decltype(yt);
    return parallel_for(blocks, 1, [&](i64 begin, i64 end) {
      for (i64 block = begin; block < end; ++block) {
        float* dscale = partial ? partial + block * width : nullptr;
        if (dscale) std::fill_n(dscale, width, 0.0f);
        for (i64 row = rows * block / blocks; row < rows * (block + 1) / blocks; ++row)
          backward_row<X, Y, decltype(rt)>(static_cast<const Y*>(grad) + row * width,
                                           static_cast<const X*>(x) + row * width, scale, rstd[row],
                                           static_cast<X*>(dx) + row * width, dscale, width);
      }
    });
  });
}

}  // namespace ha
