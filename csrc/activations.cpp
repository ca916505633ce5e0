// Activations of the form x * sigmoid(u(x)), alone or times a second tensor. Backward recomputes them.
//   SiLU:            u = x
//   GELU, tanh form: u = 2 sqrt(2 / pi) (x + 0.044715 x^3), since (1 + tanh(v)) / 2 = sigmoid(2 v)
// Inputs are [rows, width] with a row stride each, so that the halves of one projection need no copy.
#include "common.h"

namespace ha {
namespace {

constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;

template <bool kGelu>
HA_INLINE Vec gate(Vec x) {
  return 1.0f / (1.0f + exp(kGelu ? x * (-kLinear - kCubic * x * x) : -x));
}

// The derivative of x * s, where s = gate(x).
template <bool kGelu>
HA_INLINE Vec slope(Vec x, Vec s) {
  const Vec spread = x * s * (1.0f - s);
  return s + (kGelu ? spread * (kLinear + 3 * kCubic * x * x) : spread);
}

template <class Body>
Status with_variant(i64 dtype, i64 gelu, bool gated, Body body) {
  return with_dtype(dtype, [&](auto type) {
    if (!gelu) return gated ? body(type, std::false_type{}, std::true_type{}) : kBadDtype;
    return gated ? body(type, std::true_type{}, std::true_type{}) : body(type, std::true_type{}, std::false_type{});
  });
}

}  // namespace

// y = act(x) * up, or act(x) where `up` is null.
HA_EXPORT int ha_activation_forward(const void* x, const void* up, void* y, i64 rows, i64 width, i64 x_stride,
                                    i64 up_stride, i64 gelu, i64 dtype) {
  return with_variant(dtype, gelu, up, [&](auto type, auto is_gelu, auto gated) {
    using T = decltype(type);
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      const T* xs = static_cast<const T*>(x) + row * x_stride;
      const T* ups = static_cast<const T*>(up) + row * up_stride;
      T* ys = static_cast<T*>(y) + row * width;
      each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
        const Vec v = load(xs + i, n), act = v * gate<decltype(is_gelu)::value>(v);
        store(ys + i, decltype(gated)::value ? act * load(ups + i, n) : act, n);
      });
    });
  });
}

HA_EXPORT int ha_activation_backward(const void* grad, const void* x, const void* up, void* dx, void* dup, i64 rows,
                                     i64 width, i64 x_stride, i64 up_stride, i64 gelu, i64 dtype) {
  return with_variant(dtype, gelu, up, [&](auto type, auto is_gelu, auto gated) {
    using T = decltype(type);
    constexpr bool kGelu = decltype(is_gelu)::value;
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      const T* grads = static_cast<const T*>(grad) + row * width;
      const T* xs = static_cast<const T*>(x) + row * x_stride;
      const T* ups = static_cast<const T*>(up) + row * up_stride;
      T* dxs = static_cast<T*>(dx) + row * width;
      T* dups = up ? static_cast<T*>(dup) + row * width : nullptr;
      each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
        const Vec v = load(xs + i, n), s = gate<kGelu>(v);
        Vec g = load(grads + i, n);
        if constexpr (decltype(gated)::value) {
          store(dups + i, g * v * s, n);
          g *= load(ups + i, n);
        }
        store(dxs + i, g * slope<kGelu>(v, s), n);
      });
    });
  });
}

}  // namespace ha
