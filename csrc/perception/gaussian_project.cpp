// Projects 3D Gaussians onto the screen, one in each lane. With t the mean in the camera's frame, W the rows of
// the view's rotation, f the focal lengths and (u, v) = (t.x, t.y) / t.z held to 1.3 times the field of view:
//   T0 = f.x / t.z (W0 - u W2),   T1 = f.y / t.z (W1 - v W2),   a = T0' S T0,   b = T0' S T1,   c = T1' S T1.
// S is the given covariance, or R diag(scales)^2 R'. The conic is the inverse of [a + 0.3, b; b, c + 0.3].
#include "perception/gaussian_splat.h"

namespace ha {
namespace {

using namespace lanes;

constexpr float kNear = 0.2f, kBlur = 0.3f, kLeastRatio = 2.5e-5f;

// Either scales and rotations are null, or covariances is.
struct Inputs {
  const float *means, *opacities, *scales, *rotations, *covariances, *view, *projection;
};

struct Scene : Inputs {
  i64 width, height;
  float tan_x, tan_y;
  bool antialias;
};

HA_INLINE Vec affine(const float* row, Vec3 p) { return dot(splat3(row), p) + row[3]; }

// R p for the quaternion (w, v), which is not normalised here. With -w it gives R' p.
HA_INLINE Vec3 rotate(Vec w, Vec3 v, Vec3 p) {
  const Vec3 turn = splat(2) * cross(v, p);
  return p + w * turn + cross(v, turn);
}

struct Shape {
  bool given;
  Vec3 upper{}, lower{};  // xx, xy, xz and yy, yz, zz
  Vec3 scales{}, v{};
  Vec w{};

  HA_INLINE Shape(const Scene& s, i64 i, i64 n) : given(s.covariances) {
    if (given) {
      upper = columns(s.covariances + 6 * i, 6, n), lower = columns(s.covariances + 6 * i + 3, 6, n);
    } else {
      scales = columns(s.scales + 3 * i, 3, n);
      w = column(s.rotations + 4 * i, 4, n), v = columns(s.rotations + 4 * i + 1, 4, n);
    }
  }

  HA_INLINE Vec3 times(Vec3 p) const {
    if (given) return {dot(upper, p), dot({upper.y, lower.x, lower.y}, p), dot({upper.z, lower.y, lower.z}, p)};
    return rotate(w, v, scales * scales * rotate(-w, v, p));
  }
};

struct Projected {
  Shape shape;
  Vec depth, inverse_w, ndc[2], slope[2], zoom[2], a, b, c, det, ratio, opacity, dimming;
  Ints unclamped[2];
  Vec3 rows[2];

  HA_INLINE Projected(const Scene& s, i64 i, i64 n) : shape(s, i, n) {
    const Vec3 mean = columns(s.means + 3 * i, 3, n);
    depth = affine(s.view + 8, mean), inverse_w = 1 / (affine(s.projection + 12, mean) + 1e-7f);
    for (i64 k = 0; k < 2; ++k) {
      const float tangent = k ? s.tan_y : s.tan_x, size = k ? s.height : s.width;
      const Vec free = affine(s.view + 4 * k, mean) / depth;
      ndc[k] = affine(s.projection + 4 * k, mean) * inverse_w;
      slope[k] = at_most(1.3f * tangent, at_least(-1.3f * tangent, free)), unclamped[k] = slope[k] == free;
      zoom[k] = size / (2 * tangent) / depth;
      rows[k] = zoom[k] * (splat3(s.view + 4 * k) - slope[k] * splat3(s.view + 8));
    }
    const Vec3 spread = shape.times(rows[0]);
    a = dot(rows[0], spread), b = dot(rows[1], spread), c = dot(rows[1], shape.times(rows[1]));
    det = (a + kBlur) * (c + kBlur) - b * b, ratio = (a * c - b * b) / det;
    opacity = load(s.opacities + i, n), dimming = s.antialias ? root(at_least(kLeastRatio, ratio)) : splat(1);
  }
};

HA_INLINE void project(const Scene& s, i64 i, i64 n, float* splats, bool* visible) {
  const Projected p(s, i, n);
  const Vec middle = (p.a + p.c) * 0.5f + kBlur, half = (p.a - p.c) * 0.5f;
  Vec radius = at_most(0x1p30f, 3 * root(middle + root(at_least(0.1f, half * half + p.b * p.b))));
  for (i64 k = 0; k < kLanes; ++k) radius[k] = std::ceil(radius[k]);
  const Vec x = ((p.ndc[0] + 1) * float(s.width) - 1) * 0.5f, y = ((p.ndc[1] + 1) * float(s.height) - 1) * 0.5f;
  const Vec fields[kFields] = {
      x, y, (p.c + kBlur) / p.det, -p.b / p.det, (p.a + kBlur) / p.det, p.opacity * p.dimming, p.depth, radius};
  Vec poison = p.det * 0;
  for (const Vec field : fields) poison += field * 0;
  const Ints keep = (poison == 0) & (p.depth > kNear) & (p.det > 0) & (middle > 0) & (x + radius >= 1) &
                    (y + radius >= 1) & (x - radius < float(tiles_in(s.width) * kTile)) &
                    (y - radius < float(tiles_in(s.height) * kTile));
  for (i64 k = 0; k < kFields; ++k) set_column(splats + kFields * i + k, kFields, n, keep, fields[k]);
  for (i64 k = 0; k < n; ++k) visible[i + k] = keep[k];
}

struct Gradients {
  float *means, *opacities, *scales, *rotations, *covariances;
};

// The gradient of S is rows[0] pulls[0]' + rows[1] pulls[1]', which is symmetric.
HA_INLINE void pull_shape(const Shape& s, const Vec3* rows, const Vec3* pulls, const Gradients& to, i64 i, i64 n,
                          Ints keep) {
  if (s.given) {
    const Vec3 x = rows[0].x * pulls[0] + rows[1].x * pulls[1], y = rows[0].y * pulls[0] + rows[1].y * pulls[1];
    const Vec zz = rows[0].z * pulls[0].z + rows[1].z * pulls[1].z;
    set_columns(to.covariances + 6 * i, 6, n, keep, {x.x, 2 * x.y, 2 * x.z});
    set_columns(to.covariances + 6 * i + 3, 6, n, keep, {y.y, 2 * y.z, zz});
    return;
  }
  Vec3 to_scales{}, to_v{};
  Vec to_w{};
  for (i64 k = 0; k < 2; ++k) {
    // Differentiates a' R b = a.b (1 - 2 v.v) + 2 (a.v) (b.v) + 2 w v.(b x a).
    const Vec3 a = rows[k], local = splat(2) * s.scales * rotate(-s.w, s.v, pulls[k]);
    const Vec3 b = s.scales * local, normal = cross(b, a);
    to_scales = to_scales + local * rotate(-s.w, s.v, a);
    to_w += 2 * dot(s.v, normal);
    to_v = to_v + splat(2) * (dot(a, s.v) * b + dot(b, s.v) * a + s.w * normal - 2 * dot(a, b) * s.v);
  }
  set_columns(to.scales + 3 * i, 3, n, keep, to_scales);
  set_column(to.rotations + 4 * i, 4, n, keep, to_w);
  set_columns(to.rotations + 4 * i + 1, 4, n, keep, to_v);
}

HA_INLINE void pull(const Scene& s, const float* grad, const bool* visible, const Gradients& to, i64 i, i64 n) {
  const Projected p(s, i, n);
  Ints keep{};
  for (i64 k = 0; k < n; ++k) keep[k] = -visible[i + k];
  Vec g[kFields];
  for (i64 k = 0; k < kRadius; ++k) g[k] = column(grad + kFields * i + k, kFields, n);
  set_column(to.opacities + i, 1, n, keep, g[kOpacity] * p.dimming);

  const Vec a = p.a + kBlur, c = p.c + kBlur, inverse = 1 / p.det;
  Vec to_sharp{};  // the determinant before the blur
  if (s.antialias) to_sharp = p.ratio > kLeastRatio ? g[kOpacity] * p.opacity / (2 * p.dimming) * inverse : Vec{};
  const Vec to_det = (g[kXY] * p.b - g[kXX] * c - g[kYY] * a) * inverse * inverse - to_sharp * p.ratio;
  const Vec to_a = g[kYY] * inverse + to_det * c + to_sharp * p.c;
  const Vec to_c = g[kXX] * inverse + to_det * a + to_sharp * p.a;
  const Vec half_b = -0.5f * g[kXY] * inverse - p.b * (to_det + to_sharp);
  const Vec3 pulls[2] = {to_a * p.rows[0] + half_b * p.rows[1], to_c * p.rows[1] + half_b * p.rows[0]};
  pull_shape(p.shape, p.rows, pulls, to, i, n, keep);

  Vec3 to_mean{};
  Vec to_depth = g[kDepth];
  for (i64 k = 0; k < 2; ++k) {
    const Vec3 to_row = splat(2) * p.shape.times(pulls[k]);
    const Vec to_side = p.unclamped[k] ? -p.zoom[k] * dot(to_row, splat3(s.view + 8)) / p.depth : Vec{};
    const Vec to_clip = g[k] * (0.5f * (k ? s.height : s.width)) * p.inverse_w;
    to_depth -= dot(to_row, p.rows[k]) / p.depth + to_side * p.slope[k];
    to_mean = to_mean + to_side * splat3(s.view + 4 * k) +
              to_clip * (splat3(s.projection + 4 * k) - p.ndc[k] * splat3(s.projection + 12));
  }
  set_columns(to.means + 3 * i, 3, n, keep, to_mean + to_depth * splat3(s.view + 8));
}

}  // namespace

HA_EXPORT int ha_gaussian_project_forward(float* splats, bool* visible, const Inputs* inputs, i64 count,
                                          i64 width, i64 height, double tan_x, double tan_y, i64 antialias) {
  const Scene scene{*inputs, width, height, float(tan_x), float(tan_y), bool(antialias)};
  return parallel_rows(count, [&](i64 i, i64 n) HA_LAMBDA { project(scene, i, n, splats, visible); });
}

HA_EXPORT int ha_gaussian_project_backward(const float* grad, const bool* visible, const Gradients* results,
                                           const Inputs* inputs, i64 count, i64 width, i64 height,
                                           double tan_x, double tan_y, i64 antialias) {
  const Scene scene{*inputs, width, height, float(tan_x), float(tan_y), bool(antialias)};
  return parallel_rows(count, [&](i64 i, i64 n) HA_LAMBDA { pull(scene, grad, visible, *results, i, n); });
}

}  // namespace ha
