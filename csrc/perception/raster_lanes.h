// Vector helpers of the rasterizers.
#pragma once

#include "core/common.h"

namespace ha::lanes {

HA_INLINE Ints indices() {
  Ints lanes;
  for (i64 i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

HA_INLINE Vec to_float(Ints v) { return __builtin_convertvector(v, Vec); }

HA_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  int32_t joined = 0;
  for (i64 i = 0; i < kLanes; ++i) joined |= mask[i];
  return joined;
#endif
}

HA_INLINE Vec square_root(Vec v) {
  for (i64 i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

// One column of `count` rows. The other lanes are zero.
HA_INLINE Vec column(const float* from, i64 stride, i64 count) {
  Vec v{};
  for (i64 i = 0; i < count; ++i) v[i] = from[i * stride];
  return v;
}

// Writes zero in the lanes that `keep` leaves out, even over a NaN.
HA_INLINE void set_column(float* to, i64 stride, i64 count, Ints keep, Vec v) {
  v = keep ? v : Vec{};
  for (i64 i = 0; i < count; ++i) to[i * stride] = v[i];
}

// A point or direction in each lane.
struct Vec3 {
  Vec x, y, z;
};

HA_INLINE Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
HA_INLINE Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
HA_INLINE Vec3 operator*(Vec3 a, Vec3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
HA_INLINE Vec3 operator*(Vec k, Vec3 a) { return {k * a.x, k * a.y, k * a.z}; }
HA_INLINE Vec dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
HA_INLINE Vec3 cross(Vec3 a, Vec3 b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
HA_INLINE Vec3 broadcast3(const float* from) {
  return {broadcast(from[0]), broadcast(from[1]), broadcast(from[2])};
}

HA_INLINE Vec3 columns(const float* from, i64 stride, i64 count) {
  return {column(from, stride, count), column(from + 1, stride, count), column(from + 2, stride, count)};
}

HA_INLINE void set_columns(float* to, i64 stride, i64 count, Ints keep, Vec3 v) {
  set_column(to, stride, count, keep, v.x);
  set_column(to + 1, stride, count, keep, v.y);
  set_column(to + 2, stride, count, keep, v.z);
}

// Calls body(row, count) for each vector of rows, in parallel. A row's lane does not depend on the threads.
template <class Body>
Status parallel_rows(i64 rows, Body body) {
  return parallel_for((rows + kLanes - 1) / kLanes, 1024 / kLanes, [&](i64 begin, i64 end) {
    each_vector(begin * kLanes, std::min(rows, end * kLanes), body);
  });
}

}  // namespace ha::lanes
