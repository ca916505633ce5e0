// Activations of the form x * sigmoid(u(x)), alone or times a second tensor. Backward recomputes them.
//   SiLU:            u = x
//   GELU, tanh form: u = 2 sqrt(2 / pi) (x + 0.044715 x^3), since (1 + tanh(v)) / 2 = sigmoid(2 v)
// Inputs are [rows, width] with a row stride each, so that the halves of one projection need no copy.
#include "core/common.h"

namespace ha {
namespace {

constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;

// 2^t to 1e-4, which is 40 times finer than bfloat16 rounds. It saturates where sigmoid stays a normal
// number.
HA_INLINE Vec rough_exp2(Vec t) {
  t = clamp_min(-100, clamp_max(100, t));
  const Vec shifted = t + 0x1.8p23f;  // the low bits now hold the nearest integer
  const Vec r = t - (shifted - 0x1.8p23f);
  const Vec power = ((0.05517167f * r + 0.24261112f) * r + 0.69326099f) * r + 0.99992807f;
  return (Vec)((Bits)power + ((Bits)shifted << 23));
}

// sigmoid(u(x))
template <class T, bool kGelu>
HA_INLINE Vec sigmoid_factor(Vec x) {
  constexpr bool kRough = std::is_same_v<T, BFloat16>;
  constexpr float kUnit = kRough ? -1.44269504f : -1.0f;
  const Vec t = kGelu ? x * (kUnit * kLinear + kUnit * kCubic * (x * x)) : kUnit * x;
  return 1.0f / (1.0f + (kRough ? rough_exp2(t) : exp(t)));
}

// The derivative of x * s, where s = gate(x).
template <bool kGelu>
HA_INLINE Vec slope(Vec x, Vec s) {
  const Vec spread = x * s * (1.0f - s);
  return s + (kGelu ? spread * (kLinear + 3 * kCubic * (x * x)) : spread);
}

// Calls body(storage type, is GELU, is gated). SiLU exists only in its gated form.
template <class Body>
Status with_variant(i64 dtype, i64 gelu, bool gated, Body body) {
  return with_dtype(dtype, [&](auto type) {
    if (!gelu) return gated ? body(type, std::false_type{}, std::true_type{}) : kUnsupported;
    return gated ? body(type, std::true_type{}, std::true_type{})
                 : body(type, std::true_type{}, std::false_type{});
  });
}

}  // namespace

// y = act(x) * up, or act(x) where `up` is null.
HA_KERNEL(ha_activation_forward, const void* x, const void* up, void* y, i64 rows, i64 width, i64 x_stride,
          i64 up_stride, i64 gelu, i64 dtype) {
  return with_variant(dtype, gelu, up, [&](auto type, auto is_gelu, auto gated) {
    using T = decltype(type);
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      const T* xs = static_cast<const T*>(x) + row * x_stride;
      const T* ups = static_cast<const T*>(up) + row * up_stride;
      T* ys = static_cast<T*>(y) + row * width;
      const auto body = [](const Vec* in, Vec* out, Bits) HA_LAMBDA {
        out[0] = in[0] * sigmoid_factor<T, decltype(is_gelu)::value>(in[0]);
        if constexpr (decltype(gated)::value) out[0] *= in[1];
      };
      if constexpr (decltype(gated)::value) map_values<T>(begin, end, {xs, ups}, {ys}, body);
      else map_values<T>(begin, end, {xs}, {ys}, body);
    });
  });
}

HA_KERNEL(ha_activation_backward, const void* grad, const void* x, const void* up, void* dx, void* dup,
          i64 rows, i64 width, i64 x_stride, i64 up_stride, i64 gelu, i64 dtype) {
  return with_variant(dtype, gelu, up, [&](auto type, auto is_gelu, auto gated) {
    using T = decltype(type);
    constexpr bool kGelu = decltype(is_gelu)::value;
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      const T* grads = static_cast<const T*>(grad) + row * width;
      const T* xs = static_cast<const T*>(x) + row * x_stride;
      const T* ups = static_cast<const T*>(up) + row * up_stride;
      T* dxs = static_cast<T*>(dx) + row * width;
      T* dups = up ? static_cast<T*>(dup) + row * width : nullptr;
      const auto body = [](const Vec* in, Vec* out, Bits) HA_LAMBDA {
        const Vec s = sigmoid_factor<T, kGelu>(in[1]);
        out[0] = in[0] * slope<kGelu>(in[1], s);
        if constexpr (decltype(gated)::value) {
          out[0] *= in[2];
          out[1] = in[0] * (in[1] * s);
        }
      };
      if constexpr (decltype(gated)::value) map_values<T>(begin, end, {grads, xs, ups}, {dxs, dups}, body);
      else map_values<T>(begin, end, {grads, xs}, {dxs}, body);
    });
  });
}

}  // namespace ha
