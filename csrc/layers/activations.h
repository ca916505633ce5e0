// Element-wise activations. Each has its `value`, and the `gradient` of its input given that of its output.
#pragma once

#include "core/common.h"

namespace ha {

// Mirrored by `Kind` in hyperacc/ops/layers/norm_act/activations.py.
enum ActivationKind : i64 { kIdentity = 0, kClamp = 1, kLeakyRelu = 2, kHardswish = 3, kSilu = 4, kGelu = 5 };

struct Identity {
  HA_INLINE Vec value(Vec x) const { return x; }
  HA_INLINE Vec gradient(Vec, Vec grad) const { return grad; }
};

// ReLU, ReLU6 and hardtanh.
struct Clamp {
  float low, high;
  HA_INLINE Ints is_flat(Vec x) const { return (x <= low) | (x >= high); }
  HA_INLINE Vec value(Vec x) const { return clamp_min(low, clamp_max(high, x)); }
  HA_INLINE Vec gradient(Vec x, Vec grad) const { return is_flat(x) ? Vec{} : grad; }
};

struct LeakyRelu {
  float slope;
  HA_INLINE Vec value(Vec x) const { return gradient(x, x); }
  HA_INLINE Vec gradient(Vec x, Vec grad) const { return x > 0 ? grad : grad * slope; }
};

struct Hardswish {
  HA_INLINE Vec value(Vec x) const { return x * (clamp_min(0, clamp_max(6, x + 3.0f)) * (1.0f / 6)); }
  HA_INLINE Vec gradient(Vec x, Vec grad) const {
    return x <= -3.0f ? Vec{} : x >= 3.0f ? grad : grad * (x * (1.0f / 3) + 0.5f);
  }
};

struct Silu {
  // `exp` saturates, which would leave a slow subnormal number where the result should vanish.
  HA_INLINE Vec sigmoid(Vec x) const { return x < -87.0f ? Vec{} : 1.0f / (1.0f + exp(-x)); }
  HA_INLINE Vec value(Vec x) const { return x * sigmoid(x); }
  HA_INLINE Vec gradient(Vec x, Vec grad) const {
    const Vec s = sigmoid(x);
    return grad * s * (1.0f + x * (1.0f - s));
  }
};

// x Phi(x), where Phi is the normal distribution function.
struct Gelu {
  // exp(-x^2 / 2). Beyond 12 it is zero, so that no product with it is subnormal.
  HA_INLINE Vec bell(Vec x) const { return x * x > 144.0f ? Vec{} : exp(-0.5f * x * x); }

  // Formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8. torch's vector code uses it too.
  HA_INLINE Vec phi(Vec x, Vec bell) const {
    const Vec t = 1.0f / (1.0f + 0.2316419f * (Vec)((Bits)x & 0x7FFFFFFF));
    const Vec series = (((0.530702714f * t - 0.726576013f) * t + 0.710706871f) * t - 0.142248368f) * t;
    const Vec tail = (series + 0.127414796f) * t * bell;
    return x < 0 ? tail : 1.0f - tail;
  }
  HA_INLINE Vec value(Vec x) const { return x * phi(x, bell(x)); }
  HA_INLINE Vec gradient(Vec x, Vec grad) const {
    const Vec e = bell(x);
    return grad * (phi(x, e) + x * e * 0.398942280f);
  }
};

// Calls body with the activation. `first` and `second` are a clamp's limits; `first` is a leaky ReLU's slope.
template <class Body>
Status with_activation(i64 kind, double first, double second, Body body) {
  switch (kind) {
    case kIdentity: return body(Identity{});
    case kClamp: return body(Clamp{float(first), float(second)});
    case kLeakyRelu: return body(LeakyRelu{float(first)});
    case kHardswish: return body(Hardswish{});
    case kSilu: return body(Silu{});
    case kGelu: return body(Gelu{});
    default: return kUnsupported;
  }
}

}  // namespace ha
