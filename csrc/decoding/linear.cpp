// y = x W' + bias for a few rows of x. Reading W is the cost, so W is read once, in order, and never packed.
// x, W and the bias are first rounded to y's type, as autocast does. Sums are float32.
#include "core/scratch.h"
#include "decoding/sums.h"

namespace ha {
namespace {

// A tile of y has its sums in registers.
constexpr i64 kOutputs = 4, kRows = kLanes == 16 ? 4 : 2;

template <class Y, class T>
HA_INLINE Vec load_as(const T* from, i64 count) {
  if constexpr (std::is_same_v<T, Y>) return load(from, count);
  else return round_to<Y>(load(from, count));
}

// `w` has the tile's rows of W. While they are multiplied, `lines` cache lines are fetched at each step.
template <i64 kHeight, class W, class Y>
HA_INLINE void tile(const float* x, const W* const (&w)[kOutputs], Vec bias, Y* y, i64 n, i64 k, i64 outputs,
                    const char*& ahead, i64 lines) {
  Vec sums[kHeight][kOutputs] = {};
  each_vector(0, k, [&](i64 i, i64 count) HA_LAMBDA {
    for (i64 line = 0; line < lines; ++line, ahead += 64) __builtin_prefetch(ahead);
    Vec weights[kOutputs];
    for (i64 o = 0; o < kOutputs; ++o) weights[o] = load_as<Y>(w[o] + i, count);
    for (i64 r = 0; r < kHeight; ++r) {
      const Vec values = load(x + r * k + i, count);
      for (i64 o = 0; o < kOutputs; ++o) sums[r][o] += values * weights[o];
    }
  });
  for (i64 r = 0; r < kHeight; ++r) store(y + r * n, sums_of(sums[r]) + bias, outputs);
}

template <class W, class Y>
Status linear(const float* x, const W* weight, const W* bias, Y* y, i64 m, i64 n, i64 k) {
  const i64 groups = (m + kRows - 1) / kRows, step_bytes = kOutputs * kLanes * sizeof(W);
  const i64 lines = (step_bytes + 64 * groups - 1) / (64 * groups);
  return parallel_for((n + kOutputs - 1) / kOutputs, row_grain(kOutputs * k), [&](i64 begin, i64 end) {
    for (i64 first = begin * kOutputs; first < std::min(n, end * kOutputs); first += kOutputs) {
      const i64 outputs = std::min(kOutputs, n - first);
      const W* w[kOutputs];
      for (i64 o = 0; o < kOutputs; ++o) w[o] = weight + (first + std::min(o, outputs - 1)) * k;
      const Vec added = bias ? load_as<Y>(bias + first, outputs) : Vec{};
      const char* ahead = reinterpret_cast<const char*>(w[0] + kOutputs * k);
      for (i64 r = 0; r < m; r += kRows) {
        const auto run = [&](auto height) HA_LAMBDA {
          tile<height.value>(x + r * k, w, added, y + r * n + first, n, k, outputs, ahead, lines);
        };
        if (m - r >= kRows) run(std::integral_constant<i64, kRows>{});
        else if (m - r == 3) run(std::integral_constant<i64, 3>{});
        else if (m - r == 2) run(std::integral_constant<i64, 2>{});
        else run(std::integral_constant<i64, 1>{});
      }
    }
  });
}

}  // namespace

// x is [m, k], W is [n, k], and y is [m, n]. W has y's type, or is float32. The bias has W's, and may be
// null.
HA_KERNEL(ha_decoding_linear, const void* x, const void* weight, const void* bias, void* y, i64 m, i64 n,
          i64 k, i64 x_dtype, i64 w_dtype, i64 y_dtype) {
  return with_dtype(y_dtype, [&](auto yt) {
    using Y = decltype(yt);
    const Scratch<float> rounded(m * k);
    if (!rounded) return kNoMemory;
    const Status status = with_dtype(x_dtype, [&](auto xt) {
      const auto* from = static_cast<const decltype(xt)*>(x);
      each_vector(0, m * k, [&](i64 i, i64 c) HA_LAMBDA { store(rounded + i, load_as<Y>(from + i, c), c); });
      return kOk;
    });
    const auto run = [&](auto wt) {
      using W = decltype(wt);
      return linear(rounded, static_cast<const W*>(weight), static_cast<const W*>(bias), static_cast<Y*>(y),
                    m, n, k);
    };
    if (status != kOk) return status;
    return w_dtype == y_dtype ? run(yt) : w_dtype == kFloat32 ? run(float{}) : kBadDtype;
  });
}

}  // namespace ha
