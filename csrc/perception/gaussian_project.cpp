// Projects 3D Gaussians onto the screen, one in each lane. With t the mean in the camera's frame, W the rows
// of the view's rotation, f the focal lengths and (u, v) = (t.x, t.y) / t.z held to 1.3 times the field of
// view:
//   T0 = f.x / t.z (W0 - u W2),   T1 = f.y / t.z (W1 - v W2),   a = T0' S T0,   b = T0' S T1,   c = T1' S T1.
// S is the given covariance, or R diag(scales)^2 R'. The conic is the inverse of [a + 0.3, b; b, c + 0.3].
#include "perception/gaussian_splat.h"

namespace ha {
namespace {

using namespace lanes;

constexpr float kNear = 0.2f, kBlur = 0.3f, kMinRatio = 2.5e-5f;

// Either scales and rotations are null, or covariances is.
struct Inputs {
  const float *means, *opacities, *scales, *rotations, *covariances, *view, *projection;
};

struct Scene : Inputs {
  i64 width, height;
  float tan_x, tan_y;
  bool antialias;
};

HA_INLINE Vec affine(const float* row, Vec3 p) { return dot(broadcast3(row), p) + row[3]; }

// R p for the quaternion (w, v), which is not normalised here. With -w it gives R' p.
HA_INLINE Vec3 rotate(Vec w, Vec3 v, Vec3 p) {
  const Vec3 turn = broadcast(2) * cross(v, p);
  return p + w * turn + cross(v, turn);
}

// The 3D covariance S, which is either `given` or made from scales and a rotation.
struct Covariance {
  bool given;
  Vec3 upper{}, lower{};  // xx, xy, xz and yy, yz, zz
  Vec3 scales{}, v{};
  Vec w{};

  HA_INLINE Covariance(const Scene& s, i64 i, i64 n) : given(s.covariances) {
    if (given) {
      upper = columns(s.covariances + 6 * i, 6, n);
      lower = columns(s.covariances + 6 * i + 3, 6, n);
    } else {
      scales = columns(s.scales + 3 * i, 3, n);
      w = column(s.rotations + 4 * i, 4, n);
      v = columns(s.rotations + 4 * i + 1, 4, n);
    }
  }

  HA_INLINE Vec3 times(Vec3 p) const {
    if (given)
      return {dot(upper, p), dot({upper.y, lower.x, lower.y}, p), dot({upper.z, lower.y, lower.z}, p)};
    return rotate(w, v, scales * scales * rotate(-w, v, p));
  }
};

struct Projected {
  Covariance covariance;
  Vec depth, inverse_w, ndc[2], slope[2], zoom[2], a, b, c, det, ratio, opacity, compensation;
  Ints unclamped[2];
  Vec3 rows[2];

  HA_INLINE Projected(const Scene& s, i64 i, i64 n) : covariance(s, i, n) {
    const Vec3 mean = columns(s.means + 3 * i, 3, n);
    depth = affine(s.view + 8, mean);
    inverse_w = 1 / (affine(s.projection + 12, mean) + 1e-7f);
    for (i64 k = 0; k < 2; ++k) {
      const float tangent = k ? s.tan_y : s.tan_x, size = k ? s.height : s.width;
      const Vec free = affine(s.view + 4 * k, mean) / depth;
      ndc[k] = affine(s.projection + 4 * k, mean) * inverse_w;
      slope[k] = clamp_max(1.3f * tangent, clamp_min(-1.3f * tangent, free));
      unclamped[k] = slope[k] == free;
      zoom[k] = size / (2 * tangent) / depth;
      rows[k] = zoom[k] * (broadcast3(s.view + 4 * k) - slope[k] * broadcast3(s.view + 8));
    }
    const Vec3 spread = covariance.times(rows[0]);
    a = dot(rows[0], spread);
    b = dot(rows[1], spread);
    c = dot(rows[1], covariance.times(rows[1]));
    det = (a + kBlur) * (c + kBlur) - b * b;
    ratio = (a * c - b * b) / det;
    opacity = load(s.opacities + i, n);
    compensation = s.antialias ? square_root(clamp_min(kMinRatio, ratio)) : broadcast(1);
  }
};

HA_INLINE void project(const Scene& s, i64 i, i64 n, float* splats, bool* visible) {
  const Projected p(s, i, n);
  const Vec middle = (p.a + p.c) * 0.5f + kBlur, half = (p.a - p.c) * 0.5f;
  Vec radius =
      clamp_max(0x1p30f, 3 * square_root(middle + square_root(clamp_min(0.1f, half * half + p.b * p.b))));
  for (i64 k = 0; k < kLanes; ++k) radius[k] = std::ceil(radius[k]);
  const Vec x = ((p.ndc[0] + 1) * float(s.width) - 1) * 0.5f;
  const Vec y = ((p.ndc[1] + 1) * float(s.height) - 1) * 0.5f;
  const Vec fields[kFields] = {
      x,       y,     (p.c + kBlur) / p.det, -p.b / p.det, (p.a + kBlur) / p.det, p.opacity * p.compensation,
      p.depth, radius};
  Vec zero_or_nan = p.det * 0;  // NaN if any of these is not finite
  for (const Vec field : fields) zero_or_nan += field * 0;
  const Ints keep = (zero_or_nan == 0) & (p.depth > kNear) & (p.det > 0) & (middle > 0) & (x + radius >= 1) &
                    (y + radius >= 1) & (x - radius < float(tiles_in(s.width) * kTile)) &
                    (y - radius < float(tiles_in(s.height) * kTile));
  for (i64 k = 0; k < kFields; ++k) set_column(splats + kFields * i + k, kFields, n, keep, fields[k]);
  for (i64 k = 0; k < n; ++k) visible[i + k] = keep[k];
}

struct Gradients {
  float *means, *opacities, *scales, *rotations, *covariances;
};

// With D the gradient of the 2D covariance, factors[k] = sum over j of D[k][j] rows[j]. The gradient of S is
// then rows[0] factors[0]' + rows[1] factors[1]', which is symmetric.
HA_INLINE void covariance_backward(const Covariance& s, const Vec3* rows, const Vec3* factors,
                                   const Gradients& d, i64 i, i64 n, Ints keep) {
  if (s.given) {
    const Vec3 x = rows[0].x * factors[0] + rows[1].x * factors[1];
    const Vec3 y = rows[0].y * factors[0] + rows[1].y * factors[1];
    const Vec zz = rows[0].z * factors[0].z + rows[1].z * factors[1].z;
    set_columns(d.covariances + 6 * i, 6, n, keep, {x.x, 2 * x.y, 2 * x.z});
    set_columns(d.covariances + 6 * i + 3, 6, n, keep, {y.y, 2 * y.z, zz});
    return;
  }
  Vec3 d_scales{}, d_v{};
  Vec d_w{};
  for (i64 k = 0; k < 2; ++k) {
    // Differentiates a' R b = a.b (1 - 2 v.v) + 2 (a.v) (b.v) + 2 w v.(b x a).
    const Vec3 a = rows[k], local = broadcast(2) * s.scales * rotate(-s.w, s.v, factors[k]);
    const Vec3 b = s.scales * local, normal = cross(b, a);
    d_scales = d_scales + local * rotate(-s.w, s.v, a);
    d_w += 2 * dot(s.v, normal);
    d_v = d_v + broadcast(2) * (dot(a, s.v) * b + dot(b, s.v) * a + s.w * normal - 2 * dot(a, b) * s.v);
  }
  set_columns(d.scales + 3 * i, 3, n, keep, d_scales);
  set_column(d.rotations + 4 * i, 4, n, keep, d_w);
  set_columns(d.rotations + 4 * i + 1, 4, n, keep, d_v);
}

HA_INLINE void project_backward(const Scene& s, const float* grad, const bool* visible, const Gradients& d,
                                i64 i, i64 n) {
  const Projected p(s, i, n);
  Ints keep{};
  for (i64 k = 0; k < n; ++k) keep[k] = -visible[i + k];
  Vec g[kFields];
  for (i64 k = 0; k < kRadius; ++k) g[k] = column(grad + kFields * i + k, kFields, n);
  set_column(d.opacities + i, 1, n, keep, g[kOpacity] * p.compensation);

  const Vec a = p.a + kBlur, c = p.c + kBlur, inverse = 1 / p.det;
  Vec d_sharp{};  // the gradient of the determinant before the blur
  if (s.antialias)
    d_sharp = p.ratio > kMinRatio ? g[kOpacity] * p.opacity / (2 * p.compensation) * inverse : Vec{};
  const Vec d_det = (g[kXY] * p.b - g[kXX] * c - g[kYY] * a) * inverse * inverse - d_sharp * p.ratio;
  const Vec d_a = g[kYY] * inverse + d_det * c + d_sharp * p.c;
  const Vec d_c = g[kXX] * inverse + d_det * a + d_sharp * p.a;
  const Vec half_b = -0.5f * g[kXY] * inverse - p.b * (d_det + d_sharp);
  const Vec3 factors[2] = {d_a * p.rows[0] + half_b * p.rows[1], d_c * p.rows[1] + half_b * p.rows[0]};
  covariance_backward(p.covariance, p.rows, factors, d, i, n, keep);

  Vec3 d_mean{};
  Vec d_depth = g[kDepth];
  for (i64 k = 0; k < 2; ++k) {
    const Vec3 d_row = broadcast(2) * p.covariance.times(factors[k]);
    const Vec d_side = p.unclamped[k] ? -p.zoom[k] * dot(d_row, broadcast3(s.view + 8)) / p.depth : Vec{};
    const Vec d_clip = g[k] * (0.5f * (k ? s.height : s.width)) * p.inverse_w;
    d_depth -= dot(d_row, p.rows[k]) / p.depth + d_side * p.slope[k];
    d_mean = d_mean + d_side * broadcast3(s.view + 4 * k) +
             d_clip * (broadcast3(s.projection + 4 * k) - p.ndc[k] * broadcast3(s.projection + 12));
  }
  set_columns(d.means + 3 * i, 3, n, keep, d_mean + d_depth * broadcast3(s.view + 8));
}

}  // namespace

HA_KERNEL(ha_gaussian_project_forward, float* splats, bool* visible, const Inputs* inputs, i64 count,
          i64 width, i64 height, double tan_x, double tan_y, i64 antialias) {
  const Scene scene{*inputs, width, height, float(tan_x), float(tan_y), bool(antialias)};
  return parallel_rows(count, [&](i64 i, i64 n) HA_LAMBDA { project(scene, i, n, splats, visible); });
}

HA_KERNEL(ha_gaussian_project_backward, const float* grad, const bool* visible, const Gradients* results,
          const Inputs* inputs, i64 count, i64 width, i64 height, double tan_x, double tan_y, i64 antialias) {
  const Scene scene{*inputs, width, height, float(tan_x), float(tan_y), bool(antialias)};
  return parallel_rows(
      count, [&](i64 i, i64 n) HA_LAMBDA { project_backward(scene, grad, visible, *results, i, n); });
}

}  // namespace ha
