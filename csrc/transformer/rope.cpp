// y = x * cos + rot(x) * sin on the first `rotated` channels; the rest are copied. rot maps each pair (a, b)
// to (-b, a). A pair is (i, i + rotated / 2), or two neighbours when interleaved.
// Backward is the transposed map: dx = g * cos - rot(g * sin).
#include "core/common.h"

namespace ha {
namespace {

// Filled from `geometry` in hyperacc/ops/transformer/rope/__init__.py. y is contiguous, and the tables are
// float32.
struct Geometry {
  i64 size[3], x_stride[3], table_stride[3], width, rotated;
};

HA_INLINE Vec swap_neighbours(Vec v) {
  Vec swapped;
  for (i64 i = 0; i < kLanes; ++i) swapped[i] = v[i ^ 1];
  return swapped;
}

template <class T, bool kInterleaved, bool kBackward>
HA_INLINE void rotate(const T* x, const float* cos, const float* sin, T* y, i64 rotated, i64 width) {
  if constexpr (kInterleaved) {
    Vec signs;
    for (i64 i = 0; i < kLanes; ++i) signs[i] = i % 2 ? 1.0f : -1.0f;
    each_vector(0, rotated, [&](i64 i, i64 n) HA_LAMBDA {
      const Vec v = load(x + i, n), s = load(sin + i, n) * signs;
      store(y + i, v * load(cos + i, n) + (kBackward ? swap_neighbours(v * s) : swap_neighbours(v) * s), n);
    });
  } else {
    const i64 half = rotated / 2;
    each_vector(0, half, [&](i64 i, i64 n) HA_LAMBDA {
      const Vec a = load(x + i, n), b = load(x + half + i, n);
      const Vec sin_a = load(sin + i, n), sin_b = load(sin + half + i, n);
      store(y + i, a * load(cos + i, n) + b * (kBackward ? sin_b : -sin_a), n);
      store(y + half + i, b * load(cos + half + i, n) + a * (kBackward ? -sin_a : sin_b), n);
    });
  }
  if (rotated < width) std::copy(x + rotated, x + width, y + rotated);
}

template <class T, bool kInterleaved, bool kBackward>
Status rotate_all(const T* x, const float* cos, const float* sin, T* y, const Geometry g) {
  return parallel_for(g.size[0] * g.size[1] * g.size[2], row_grain(g.width), [&](i64 begin, i64 end) {
    i64 a = begin / g.size[2] / g.size[1], b = begin / g.size[2] % g.size[1], c = begin % g.size[2];
    for (i64 row = begin; row < end; ++row) {
      const i64 from = a * g.x_stride[0] + b * g.x_stride[1] + c * g.x_stride[2];
      const i64 table = a * g.table_stride[0] + b * g.table_stride[1] + c * g.table_stride[2];
      rotate<T, kInterleaved, kBackward>(x + from, cos + table, sin + table, y + row * g.width, g.rotated,
                                         g.width);
      if (++c < g.size[2]) continue;
      c = 0;
      if (++b < g.size[1]) continue;
      b = 0;
      ++a;
    }
  });
}

}  // namespace

HA_KERNEL(ha_rope, const void* x, const float* cos, const float* sin, void* y, const Geometry* g,
          i64 interleaved, i64 backward, i64 dtype) {
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = interleaved ? (backward ? rotate_all<T, true, true> : rotate_all<T, true, false>)
                                 : (backward ? rotate_all<T, false, true> : rotate_all<T, false, false>);
    return run(static_cast<const T*>(x), cos, sin, static_cast<T*>(y), *g);
  });
}

}  // namespace ha
