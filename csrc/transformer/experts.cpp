// The work between the matrix products of stacked experts. Rows are sorted by expert, and positions[t, j] is
// the row of token t's j-th choice. Rows from `count` on belong to no expert.
//   gate:    g = min(gate, limit), u = clamp(up, -limit, limit)
//            y = g sigmoid(g (linear + cubic g^2)) (u + offset)
//   combine: y[t] = sum over j of weights[t, j] rows[positions[t, j]]
#include "core/common.h"

namespace ha {
namespace {

struct Gate {
  float linear, cubic, limit, offset;

  HA_INLINE Vec sigmoid(Vec g) const { return 1.0f / (1.0f + exp(-g * (linear + cubic * (g * g)))); }
  HA_INLINE Vec factor(Vec up) const { return clamp_min(-limit, clamp_max(limit, up)) + offset; }
};

// Values i to i + n of both halves of a row that has 2 * width.
template <class T>
HA_INLINE void load_pair(const T* row, i64 width, bool interleaved, i64 i, i64 n, Vec& gate, Vec& up) {
  if (!interleaved) {
    gate = load(row + i, n), up = load(row + width + i, n);
    return;
  }
  const Vec low = load(row + 2 * i, std::min(2 * n, kLanes));
  const Vec high = 2 * n > kLanes ? load(row + 2 * i + kLanes, 2 * n - kLanes) : Vec{};
  Vec even{}, odd{};
  for (i64 k = 0; k < kLanes / 2; ++k) {
    even[k] = low[2 * k], even[k + kLanes / 2] = high[2 * k];
    odd[k] = low[2 * k + 1], odd[k + kLanes / 2] = high[2 * k + 1];
  }
  gate = even, up = odd;
}

template <class T>
HA_INLINE void store_pair(T* row, i64 width, bool interleaved, i64 i, i64 n, Vec gate, Vec up) {
  if (!interleaved) return store(row + i, gate, n), store(row + width + i, up, n);
  Vec low{}, high{};
  for (i64 k = 0; k < kLanes / 2; ++k) {
    low[2 * k] = gate[k], high[2 * k] = gate[k + kLanes / 2];
    low[2 * k + 1] = up[k], high[2 * k + 1] = up[k + kLanes / 2];
  }
  store(row + 2 * i, low, std::min(2 * n, kLanes));
  if (2 * n > kLanes) store(row + 2 * i + kLanes, high, 2 * n - kLanes);
}

bool are_rows(const i64* positions, i64 rows) {
  return std::all_of(positions, positions + rows, [=](i64 row) { return 0 <= row && row < rows; });
}

}  // namespace

HA_KERNEL(ha_expert_gate_forward, const void* x, void* y, i64 rows, i64 width, i64 interleaved, double linear,
          double cubic, double limit, double offset, i64 dtype) {
  const Gate form{float(linear), float(cubic), float(limit), float(offset)};
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      each_vector(begin, end, [&, form](i64 i, i64 n) HA_LAMBDA {
        Vec gate, up;
        load_pair(static_cast<const T*>(x) + 2 * row * width, width, interleaved, i, n, gate, up);
        const Vec g = clamp_max(form.limit, gate);
        store(static_cast<T*>(y) + row * width + i, g * form.sigmoid(g) * form.factor(up), n);
      });
    });
  });
}

HA_KERNEL(ha_expert_gate_backward, const void* grad, const void* x, void* dx, i64 rows, i64 width,
          i64 interleaved, double linear, double cubic, double limit, double offset, i64 dtype) {
  const Gate form{float(linear), float(cubic), float(limit), float(offset)};
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_spans(rows, width, [&](i64 row, i64 begin, i64 end) {
      each_vector(begin, end, [&, form](i64 i, i64 n) HA_LAMBDA {
        Vec gate, up;
        load_pair(static_cast<const T*>(x) + 2 * row * width, width, interleaved, i, n, gate, up);
        const Vec dy = load(static_cast<const T*>(grad) + row * width + i, n);
        const Vec g = clamp_max(form.limit, gate), s = form.sigmoid(g);
        const Vec slope = s + g * s * (1.0f - s) * (form.linear + 3 * form.cubic * (g * g));
        const Vec dgate = gate > form.limit ? Vec{} : dy * form.factor(up) * slope;
        const Vec dup = (up > form.limit) | (up < -form.limit) ? Vec{} : dy * (g * s);
        store_pair(static_cast<T*>(dx) + 2 * row * width, width, interleaved, i, n, dgate, dup);
      });
    });
  });
}

// Null `weights` count as ones.
HA_KERNEL(ha_combine_forward, const void* rows, const float* weights, const i64* positions, i64 count,
          void* y, i64 tokens, i64 choices, i64 width, i64 dtype) {
  if (!are_rows(positions, tokens * choices)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(tokens, row_grain(choices * width), [&](i64 begin, i64 end) {
      for (i64 t = begin; t < end; ++t) {
        each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA {
          Vec total{};
          for (i64 slot = t * choices; slot < (t + 1) * choices; ++slot) {
            if (positions[slot] >= count) continue;
            const Vec values = load(static_cast<const T*>(rows) + positions[slot] * width + i, n);
            total += weights ? weights[slot] * values : values;
          }
          store(static_cast<T*>(y) + t * width + i, total, n);
        });
      }
    });
  });
}

// `positions` names each row once. `dweights` may be null.
HA_KERNEL(ha_combine_backward, const void* grad, const void* rows, const float* weights, const i64* positions,
          i64 count, void* drows, float* dweights, i64 tokens, i64 choices, i64 width, i64 dtype) {
  if (!are_rows(positions, tokens * choices)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(tokens * choices, row_grain(width), [&](i64 begin, i64 end) {
      for (i64 slot = begin; slot < end; ++slot) {
        const bool is_routed = positions[slot] < count;
        const T* dy = static_cast<const T*>(grad) + slot / choices * width;
        const T* row = static_cast<const T*>(rows) + positions[slot] * width;
        T* drow = static_cast<T*>(drows) + positions[slot] * width;
        const float weight = weights ? weights[slot] : 1.0f;
        each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA {
          store(drow + i, is_routed ? weight * load(dy + i, n) : Vec{}, n);
        });
        const auto product = [&](i64 i, i64 n) HA_LAMBDA { return load(dy + i, n) * load(row + i, n); };
        if (dweights) dweights[slot] = is_routed ? sum_over(width, product) : 0.0f;
      }
    });
  });
}

}  // namespace ha
