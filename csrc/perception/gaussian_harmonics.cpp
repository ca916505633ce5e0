// Colour from real spherical harmonics, one Gaussian in each lane. For the unit direction (x, y, z), harmonic
// l^2 + l + m is a cubic in z, from `table`, times the real (m >= 0) or imaginary part of (x + iy)^|m|.
#include "perception/raster_lanes.h"

namespace ha {
namespace {

using namespace lanes;

struct Direction {
  Vec3 unit;
  Vec inverse_length, real[4], imaginary[4];
  Ints keep{};

  HA_INLINE Direction(const float* means, const float* eye, const bool* visible, i64 n) {
    const Vec3 ray = columns(means, 3, n) - broadcast3(eye);
    inverse_length = 1 / square_root(clamp_min(1e-24f, dot(ray, ray)));
    unit = inverse_length * ray;
    real[0] = broadcast(1);
    imaginary[0] = Vec{};
    for (i64 m = 1; m < 4; ++m) {
      real[m] = real[m - 1] * unit.x - imaginary[m - 1] * unit.y;
      imaginary[m] = real[m - 1] * unit.y + imaginary[m - 1] * unit.x;
    }
    for (i64 k = 0; k < n; ++k) keep[k] = -visible[k];
  }

  // The factor that depends on the azimuth.
  HA_INLINE Vec azimuthal(i64 m) const { return m < 0 ? imaginary[-m] : real[m]; }
  HA_INLINE Vec cubic(const float* c) const {
    return ((c[3] * unit.z + c[2]) * unit.z + c[1]) * unit.z + c[0];
  }

  HA_INLINE Vec3 gradient(const float* c, i64 m) const {
    const Vec d_z = ((3 * c[3] * unit.z + 2 * c[2]) * unit.z + c[1]) * azimuthal(m);
    const Vec size = cubic(c) * float(m);
    if (m > 0) return {size * real[m - 1], -size * imaginary[m - 1], d_z};
    if (m < 0) return {-size * imaginary[-m - 1], -size * real[-m - 1], d_z};
    return {Vec{}, Vec{}, d_z};
  }
};

template <class Body>
HA_INLINE void each_harmonic(i64 degree, Body body) {
  for (i64 l = 0; l <= degree; ++l)
    for (i64 m = -l; m <= l; ++m) body(l * l + l + m, m);
}

}  // namespace

// coefficients [count, stored, 3] -> colors [count, 3], and `unclamped`, which says where the clamp at zero
// passes a gradient
HA_KERNEL(ha_gaussian_harmonics_forward, float* colors, bool* unclamped, const float* coefficients,
          const float* means, const float* eye, const bool* visible, const float* table, i64 count,
          i64 stored, i64 degree) {
  return parallel_rows(count, [&](i64 i, i64 n) HA_LAMBDA {
    const Direction d(means + 3 * i, eye, visible + i, n);
    Vec3 total{broadcast(0.5f), broadcast(0.5f), broadcast(0.5f)};
    each_harmonic(degree, [&](i64 k, i64 m) HA_LAMBDA {
      const Vec basis = d.cubic(table + 4 * k) * d.azimuthal(m);
      total = total + basis * columns(coefficients + 3 * (i * stored + k), 3 * stored, n);
    });
    const Vec channels[3] = {total.x, total.y, total.z};
    for (i64 c = 0; c < 3; ++c) {
      set_column(colors + 3 * i + c, 3, n, d.keep, clamp_min(0, channels[c]));
      for (i64 k = 0; k < n; ++k) unclamped[3 * (i + k) + c] = d.keep[k] && channels[c][k] >= 0;
    }
  });
}

HA_KERNEL(ha_gaussian_harmonics_backward, const float* grad, const bool* unclamped, float* d_coefficients,
          float* d_means, const float* coefficients, const float* means, const float* eye,
          const bool* visible, const float* table, i64 count, i64 stored, i64 degree) {
  const i64 used = (degree + 1) * (degree + 1);
  return parallel_rows(count, [&](i64 i, i64 n) HA_LAMBDA {
    const Direction d(means + 3 * i, eye, visible + i, n);
    float passed[3 * kLanes];
    for (i64 k = 0; k < 3 * n; ++k) passed[k] = unclamped[3 * i + k] ? grad[3 * i + k] : 0;
    const Vec3 g = columns(passed, 3, n);
    Vec3 d_unit{};
    each_harmonic(degree, [&](i64 k, i64 m) HA_LAMBDA {
      const i64 at = 3 * (i * stored + k);
      set_columns(d_coefficients + at, 3 * stored, n, d.keep, d.cubic(table + 4 * k) * d.azimuthal(m) * g);
      d_unit = d_unit + dot(g, columns(coefficients + at, 3 * stored, n)) * d.gradient(table + 4 * k, m);
    });
    for (i64 k = 0; k < n; ++k)
      std::fill_n(d_coefficients + 3 * ((i + k) * stored + used), 3 * (stored - used), 0.0f);
    set_columns(d_means + 3 * i, 3, n, d.keep, d.inverse_length * (d_unit - dot(d_unit, d.unit) * d.unit));
  });
}

}  // namespace ha
