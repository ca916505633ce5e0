// The sums of several vectors at once, which takes fewer shuffles than summing each.
#pragma once

#include "core/common.h"

namespace ha {

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
HA_INLINE Vec fold(Vec a, Vec b) {
#if defined(__clang__)
  Vec result;
  for (int i = 0; i < kLanes / 2; ++i)
    result[i] = a[2 * i] + a[2 * i + 1], result[i + kLanes / 2] = b[2 * i] + b[2 * i + 1];
  return result;
#else
  Ints even;
  for (int i = 0; i < kLanes; ++i) even[i] = 2 * i;
  return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
}

// Lane i of the result is the sum of v[i]. kCount is a power of two, up to kLanes. It overwrites v.
template <i64 kCount>
HA_INLINE Vec sums_of(Vec (&v)[kCount]) {
#pragma GCC unroll 4
  for (i64 left = kCount / 2; left > 0; left /= 2)
#pragma GCC unroll 8
    for (i64 i = 0; i < left; ++i) v[i] = fold(v[2 * i], v[2 * i + 1]);
  for (i64 lanes = kLanes / kCount; lanes > 1; lanes /= 2) v[0] = fold(v[0], v[0]);
  return v[0];
}

}  // namespace ha
