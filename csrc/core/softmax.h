// What a softmax over rows of any length needs.
#pragma once

#include "core/common.h"

namespace ha {

// Keeps the first `count` lanes, and sets the others to `rest`.
HA_INLINE Vec first_lanes(Vec v, i64 count, float rest) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < int(count) ? v : broadcast(rest);
}

template <class T>
HA_INLINE float maximum(const T* x, i64 size) {
  Vec maxima[4];
  for (Vec& largest : maxima) largest = broadcast(-INFINITY);
  const auto update = [](Vec& largest, Vec v) HA_LAMBDA { largest = largest > v ? largest : v; };
  i64 i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    for (i64 v = 0; v < 4; ++v) update(maxima[v], load(x + i + v * kLanes));
  each_vector(i, size,
              [&](i64 j, i64 n) HA_LAMBDA { update(maxima[0], first_lanes(load(x + j, n), n, -INFINITY)); });
  for (i64 v = 1; v < 4; ++v) update(maxima[0], maxima[v]);
  float largest = -INFINITY;
  for (i64 lane = 0; lane < kLanes; ++lane) largest = std::max(largest, maxima[0][lane]);
  return largest;
}

}  // namespace ha
