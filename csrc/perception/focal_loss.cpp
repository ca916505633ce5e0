// The focal losses. Each kernel writes the float32 losses, or with `grad` the gradient of the logits.
//
// Softmax, with p the probability of the target and q = 1 - p summed from the other classes:
//   loss = -a q^g log p          dx[c] = a q^g (g p log(p) / q - 1) ([c = target] - softmax(x)[c])
// Sigmoid, with p = sigmoid(x), the target y, its cross-entropy e, and m = p (1 - y) + (1 - p) y:
//   loss = a m^g e               dx = a m^g (p - y + g e (1 - 2y) p (1 - p) / m)
#include <cfloat>

#include "core/common.h"

namespace ha {
namespace {

// For positive, normal numbers. A NaN is lost.
HA_INLINE Vec log(Vec x) {
  const Ints exponent = ((Ints)x - 0x3F3504F3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  const Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  const Vec s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
  const Vec series = 2 + s2 * (2.0f / 3 + s2 * (2.0f / 5 + s2 * (2.0f / 7 + s2 * (2.0f / 9))));
  return __builtin_convertvector(exponent, Vec) * 0.693147181f + s * series;
}

HA_INLINE Vec power(Vec base, float gamma) {
  return gamma == 2 ? base * base : exp(gamma * log(clamp_min(FLT_MIN, base)));
}

struct Problem {
  const void* logits;
  const i64* targets;
  const float *soft, *weights, *grad;
  void* out;
  i64 rows, classes;
  float gamma, alpha;

  bool has_class_above(i64 highest) const {
    i64 row_max = highest;  // without an early exit, the loop is vectorised
    for (i64 row = 0; targets && row < rows; ++row) row_max = std::max(row_max, targets[row]);
    return row_max > highest;
  }

  float weight(i64 target) const { return weights && target >= 0 && target < classes ? weights[target] : 1; }
};

// Calls body(column, rows, columns) on squares that cover [count, width]. The last may overlap the one
// before.
template <class Body>
HA_INLINE void each_square(i64 count, i64 width, Body body) {
  if (count == kLanes && width >= kLanes)
    for (i64 c = 0; c < width; c += kLanes) body(std::min(c, width - kLanes), kLanes, kLanes);
  else
    for (i64 c = 0; c < width; c += kLanes) body(c, count, std::min(kLanes, width - c));
}

// Each lane takes a row, because there are often fewer classes than lanes. Rows are read through a transposed
// tile.
template <class T>
void softmax_rows(const Problem& in, i64 first, i64 count) {
  constexpr i64 kTile = 256;
  const T* x = static_cast<const T*>(in.logits) + first * in.classes;
  const i64 classes = in.classes;
  // The reads below jump between rows, which defeats the hardware prefetcher.
  for (i64 i = 0; classes <= kTile && i < kLanes * classes; i += 64 / sizeof(T)) {
    __builtin_prefetch(x + 4 * kLanes * classes + i);
    if (in.grad) __builtin_prefetch(static_cast<T*>(in.out) + (first + 4 * kLanes) * classes + i, 1);
  }
  alignas(64) float chosen_values[kLanes] = {}, weights[kLanes] = {}, targets[kLanes] = {};
  for (i64 row = 0; row < count; ++row) {
    const i64 t = std::max<i64>(in.targets[first + row], -1);
    targets[row] = t;
    weights[row] = in.weight(t);
    chosen_values[row] = load(x + row * classes + std::max<i64>(t, 0), 1)[0];
  }
  Vec tile[kTile];
  const auto read = [&](i64 begin, i64 width) HA_LAMBDA {
    each_square(count, width, [&](i64 c, i64 rows, i64 columns) HA_LAMBDA {
      Vec square[kLanes];
      for (i64 row = 0; row < kLanes; ++row)
        square[row] = row < rows ? load(x + row * classes + begin + c, columns) : Vec{};
      transpose(square);
      for (i64 k = 0; k < kLanes; ++k) tile[c + k] = square[k];
    });
  };
  read(0, std::min(kTile, classes));
  const Vec chosen = load(chosen_values), weight = load(weights);
  const Ints target = __builtin_convertvector(load(targets), Ints);
  Vec row_max = clamp_min(-FLT_MAX, chosen), rest{};
  for (i64 begin = 0; begin < in.classes; begin += kTile) {
    const i64 width = std::min(kTile, in.classes - begin);
    if (begin) read(begin, width);
    const Vec old_max = row_max;
    for (i64 c = 0; c < width; ++c) row_max = tile[c] > row_max ? tile[c] : row_max;
    Vec part{};
    for (i64 c = 0; c < width; ++c) {
      tile[c] = exp(tile[c] - row_max);
      part += target == int32_t(begin + c) ? Vec{} : tile[c];
    }
    rest = (begin ? rest * exp(old_max - row_max) : rest) + part;
  }
  const Vec own = exp(chosen - row_max), total = rest + own, q = rest / total;
  const Vec ratio =
      q < 0.01f ? -1 - q * (0.5f + q * (1.0f / 3)) : (chosen - row_max - log(total)) / q;  // log(p) / q
  const Vec scale = in.alpha * weight * power(q, in.gamma);
  if (!in.grad)
    return store(static_cast<float*>(in.out) + first, target < 0 ? Vec{} : -scale * ratio * q, count);
  const Vec slope = load(in.grad + first, count) * scale * (in.gamma * own / total * ratio - 1);
  const Vec others = -slope / total;
  T* dx = static_cast<T*>(in.out) + first * in.classes;
  for (i64 begin = 0; begin < in.classes; begin += kTile) {
    const i64 width = std::min(kTile, in.classes - begin);
    if (in.classes > kTile) {
      read(begin, width);
      for (i64 c = 0; c < width; ++c) tile[c] = exp(tile[c] - row_max);
    }
    for (i64 c = 0; c < width; ++c)
      tile[c] = target < 0 ? Vec{} : target == int32_t(begin + c) ? slope * q : others * tile[c];
    each_square(count, width, [&](i64 c, i64 rows, i64 columns) HA_LAMBDA {
      Vec square[kLanes];
      for (i64 k = 0; k < kLanes; ++k) square[k] = tile[c + k];
      transpose(square);
      for (i64 row = 0; row < rows; ++row) store(dx + row * classes + begin + c, square[row], columns);
    });
  }
}

constexpr i64 kSpan = 2048;

// Takes the values [begin, end) of the flattened logits, at most kSpan of them.
template <class T>
void sigmoid_span(const Problem& in, i64 begin, i64 end) {
  float hard[kSpan], scales[kSpan];
  const float* ys = in.soft ? in.soft + begin : hard;
  if (!in.soft) std::fill_n(hard, end - begin, 0.0f);
  for (i64 row = begin / in.classes; !in.soft && row * in.classes < end; ++row) {
    const i64 target = in.targets[row], at = row * in.classes;
    if (target >= 0 && target < in.classes && at + target >= begin && at + target < end)
      hard[at + target - begin] = 1;
    if (in.weights)
      std::fill(scales + (std::max(at, begin) - begin), scales + (std::min(at + in.classes, end) - begin),
                in.weight(target));
  }
  each_vector(0, end - begin, [&](i64 i, i64 n) HA_LAMBDA {
    const Vec x = load(static_cast<const T*>(in.logits) + begin + i, n), y = load(ys + i, n);
    const Vec small = exp(x < 0 ? x : -x), large = 1 / (1 + small);
    const Vec p = x < 0 ? small * large : large, q = x < 0 ? large : small * large;
    const Vec tail = small < 0.01f ? small * (1 - small * (0.5f - small * (1.0f / 3))) : log(1 + small);
    const Vec entropy = x * (x < 0 ? -y : 1 - y) + tail, miss = p * (1 - y) + q * y;
    Vec scale = power(miss, in.gamma);
    if (in.alpha >= 0) scale *= in.alpha * y + (1 - in.alpha) * (1 - y);
    if (in.weights && !in.soft) scale *= load(scales + i, n);
    if (!in.grad) return store(static_cast<float*>(in.out) + begin + i, scale * entropy, n);
    const Vec slope =
        p * (1 - y) - q * y + in.gamma * entropy * (1 - 2 * y) * (p * q / clamp_min(FLT_MIN, miss));
    store(static_cast<T*>(in.out) + begin + i, load(in.grad + begin + i, n) * scale * slope, n);
  });
}

}  // namespace

// The third argument is unused. It gives both losses one prototype.
HA_KERNEL(ha_softmax_focal_loss, const void* logits, const i64* targets, const float*, const float* weights,
          const float* grad, void* out, i64 rows, i64 classes, double gamma, double alpha, i64 dtype) {
  const Problem in{logits, targets, nullptr, weights, grad, out, rows, classes, float(gamma), float(alpha)};
  if (!targets || classes > 1 << 24) return kUnsupported;  // a class must be exact as a float
  if (in.has_class_above(classes - 1)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    return parallel_for((rows + kLanes - 1) / kLanes, row_grain(classes * kLanes), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i)
        softmax_rows<decltype(type)>(in, i * kLanes, std::min(kLanes, rows - i * kLanes));
    });
  });
}

// One of `targets` [rows] and `soft` [rows, classes] is given.
HA_KERNEL(ha_sigmoid_focal_loss, const void* logits, const i64* targets, const float* soft,
          const float* weights, const float* grad, void* out, i64 rows, i64 classes, double gamma,
          double alpha, i64 dtype) {
  const Problem in{logits, targets, soft, weights, grad, out, rows, classes, float(gamma), float(alpha)};
  if (in.has_class_above(classes)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    return parallel_for((rows * classes + kSpan - 1) / kSpan, row_grain(kSpan), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i)
        sigmoid_span<decltype(type)>(in, i * kSpan, std::min((i + 1) * kSpan, rows * classes));
    });
  });
}

}  // namespace ha
