// Cross-entropy of logits [rows, classes] with label smoothing s:
//   loss = log sum exp(x) - (1 - s) x[target] - s mean(x)
//   dx   = grad (softmax(x) - (1 - s) [c = target] - s / classes)
// `stats` is [rows, 2]: the row's maximum and sum exp(x - maximum). One number would round away the
// precision of the probabilities when the logits are large.
#include "core/softmax.h"

namespace ha {
namespace {

bool in_range(const i64* targets, i64 rows, i64 classes, i64 ignore_index) {
  return std::all_of(targets, targets + rows,
                     [&](i64 t) { return t == ignore_index || (t >= 0 && t < classes); });
}

// Where the softmax is NaN, torch's gradient is NaN too, even in a row that is ignored.
template <class T>
bool has_softmax(const T* x, i64 classes) {
  const float row_max = maximum(x, classes);
  const auto shifted = [&](i64 i, i64 n) HA_LAMBDA { return first_lanes(load(x + i, n) - row_max, n, 0); };
  // No shifted logit is positive, so the comparison fails only if one is NaN.
  return std::isfinite(row_max) && sum_over(classes, shifted) <= 0;
}

}  // namespace

HA_KERNEL(ha_cross_entropy_forward, const void* logits, const i64* targets, float* losses, float* stats,
          i64 rows, i64 classes, i64 ignore_index, double smoothing, i64 dtype) {
  if (!in_range(targets, rows, classes, ignore_index)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(rows, row_grain(classes), [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(logits) + row * classes;
        if (targets[row] == ignore_index) {
          losses[row] = stats[2 * row] = 0;
          stats[2 * row + 1] = has_softmax(x, classes) ? 0 : NAN;
          continue;
        }
        const float row_max = stats[2 * row] = maximum(x, classes);
        const float total = stats[2 * row + 1] = sum_over(classes, [&](i64 i, i64 n) HA_LAMBDA {
          __builtin_prefetch(x + classes + i, 0, 2);  // the next row, while this one keeps the core busy
          return first_lanes(exp(load(x + i, n) - row_max), n, 0);
        });
        double loss = std::log(total) + (1 - smoothing) * (row_max - load(x + targets[row], 1)[0]);
        if (smoothing > 0)
          loss += smoothing / classes * sum_over(classes, [&](i64 i, i64 n) HA_LAMBDA {
                    return first_lanes(row_max - load(x + i, n), n, 0);
                  });
        losses[row] = loss;
      }
    });
  });
}

// `result` may be `logits` itself.
HA_KERNEL(ha_cross_entropy_backward, const float* grads, const void* logits, const i64* targets,
          const float* stats, void* result, i64 rows, i64 classes, i64 ignore_index, double smoothing,
          i64 dtype) {
  if (!in_range(targets, rows, classes, ignore_index)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(rows, row_grain(classes), [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(logits) + row * classes;
        T* dx = static_cast<T*>(result) + row * classes;
        const i64 target = targets[row];
        if (target == ignore_index) {
          const Vec zero_or_nan = broadcast(stats[2 * row + 1]);
          each_vector(0, classes, [&](i64 i, i64 n) HA_LAMBDA { store(dx + i, zero_or_nan, n); });
          continue;
        }
        const float row_max = stats[2 * row], scale = grads[row] / stats[2 * row + 1];
        const float uniform = grads[row] * smoothing / classes;
        const auto gradient = [&](i64 i, i64 n)
                                  HA_LAMBDA { return exp(load(x + i, n) - row_max) * scale - uniform; };
        const Vec at_target = gradient(target, 1) - float(grads[row] * (1 - smoothing));
        each_vector(0, classes, [&](i64 i, i64 n) HA_LAMBDA { store(dx + i, gradient(i, n), n); });
        store(dx + target, at_target, 1);
      }
    });
  });
}

}  // namespace ha
