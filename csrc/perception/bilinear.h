// Bilinear sampling from the levels of a flattened pyramid, for the two deformable operators.
#pragma once

#include <atomic>

#include "core/common.h"
#include "core/scratch.h"

namespace ha {

// `shapes` holds (height, width) pairs. A side must also be exact as a float.
inline bool levels_fit(const i64* shapes, const i64* starts, i64 levels, i64 rows) {
  for (i64 level = 0; level < levels; ++level) {
    const i64 height = shapes[2 * level], width = shapes[2 * level + 1], start = starts[level];
    if (std::min(height, width) < 1 || std::max(height, width) > 1 << 24) return false;
    if (start < 0 || start > rows - height * width) return false;
  }
  return true;
}

// Along one axis, for a normalised coordinate in each lane: the pixel at or before it, its distance from that
// pixel, and whether that pixel or the next is on the map.
struct Cells {
  Ints index;
  Vec fraction;
  Ints in_range;
};

// It rounds as grid_sample(2x - 1) does. Models start with samples exactly on pixels, where rounding decides
// which side's slope becomes the gradient.
HA_INLINE Cells cells(Vec x, Vec size) {
  Vec position = ((x - 0.5f) + 0.5f) * size - 0.5f;
  const Ints in_range = (position >= -1.0f) & (position < size);
  position = in_range ? position : Vec{};
  const Ints whole = __builtin_convertvector(position, Ints);
  const Ints index = whole + (position < __builtin_convertvector(whole, Vec));  // true is -1
  return {index, position - __builtin_convertvector(index, Vec), in_range};
}

// The interpolation of four corners (top left, top right, bottom left, bottom right) and its slopes in
// pixels.
struct Slopes {
  float value, x, y;
};

HA_INLINE Slopes slopes(const float* corners, float fraction_x, float fraction_y) {
  const float upper_slope = corners[1] - corners[0], lower_slope = corners[3] - corners[2];
  const float upper = corners[0] + fraction_x * upper_slope, lower = corners[2] + fraction_x * lower_slope;
  return {upper + fraction_y * (lower - upper), upper_slope + fraction_y * (lower_slope - upper_slope),
          lower - upper};
}

// Writes the sum of each of four vectors.
HA_INLINE void sum_each(const Vec (&v)[4], float* to) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256 left = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
  const __m256 right = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
  const __m256 halves = _mm256_shuffle_ps(left, right, 0x44) + _mm256_shuffle_ps(left, right, 0xEE);
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#else
  for (i64 k = 0; k < 4; ++k) to[k] = sum(v[k]);
#endif
}

}  // namespace ha
