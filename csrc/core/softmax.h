// What a softmax over rows of any length needs.
#pragma once

#include "core/common.h"

namespace ha {

HA_INLINE Vec first_lanes(Vec v, i64 count, float rest) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < int(count) ? v : splat(rest);
}

template <class T>
HA_INLINE float maximum(const T* x, i64 size) {
  Vec tops[4];
  for (Vec& top : tops) top = splat(-INFINITY);
  const auto raise = [](Vec& top, Vec v) HA_LAMBDA { top = top > v ? top : v; };
  i64 i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    for (i64 v = 0; v < 4; ++v) raise(tops[v], load(x + i + v * kLanes));
  each_vector(i, size, [&](i64 j, i64 n) HA_LAMBDA { raise(tops[0], first_lanes(load(x + j, n), n, -INFINITY)); });
  for (i64 v = 1; v < 4; ++v) raise(tops[0], tops[v]);
  float top = -INFINITY;
  for (i64 lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[0][lane]);
  return top;
}

}  // namespace ha
