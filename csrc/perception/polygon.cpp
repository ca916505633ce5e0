// Soft polygons. For a pixel p and the edge from a to b, with u = p - a and e = b - a:
//   t = u.e / (e.e + eps) clamped to [0, 1],   r = u - t e,   D = the least r.r over the edges.
#include "perception/raster_lanes.h"

namespace ha {
namespace {

using namespace lanes;

enum Mode : i64 { kBoundary = 0, kMask = 1, kHardMask = 2 };
constexpr float kEps = 1e-5f, kFar = 0x1p31f;
constexpr i64 kRun = 4;  // vectors that share the set-up of an edge

struct Edge {
  float ax, ay, bx, by, ex, ey, inverse;
  i64 next;

  HA_INLINE Edge(const float* vertices, i64 count, i64 i) : next(i + 1 < count ? i + 1 : 0) {
    ax = vertices[2 * i];
    ay = vertices[2 * i + 1];
    bx = vertices[2 * next];
    by = vertices[2 * next + 1];
    ex = bx - ax;
    ey = by - ay;
    inverse = 1 / (ex * ex + ey * ey + kEps);
  }
};

HA_INLINE void find_nearest(const float* vertices, i64 count, const Vec* x, float y, Vec* least,
                            Ints* nearest) {
  for (i64 i = 0; i < count; ++i) {
    const Edge e(vertices, count, i);
    const float uy = y - e.ay;
    for (i64 k = 0; k < kRun; ++k) {
      const Vec ux = x[k] - e.ax, t = clamp_min(0, (ux * e.ex + uy * e.ey) * e.inverse);
      // Measured from b itself past the end, so that the two edges at a corner tie exactly.
      const Vec rx = t > 1 ? x[k] - e.bx : ux - t * e.ex, ry = t > 1 ? broadcast(y - e.by) : uy - t * e.ey;
      const Vec squared = rx * rx + ry * ry;
      const Ints closer = squared < least[k];
      least[k] = closer ? squared : least[k];
      nearest[k] = closer ? Ints{} + int32_t(i) : nearest[k];
    }
  }
}

HA_INLINE void find_inside(const float* vertices, i64 count, const Vec* x, float y, Ints* inside) {
  for (i64 i = 0; i < count; ++i) {
    const Edge e(vertices, count, i);
    if ((e.ay > y) == (e.by > y)) continue;
    const float crossing = e.ex * (y - e.by) / e.ey + e.bx;
    for (i64 k = 0; k < kRun; ++k) inside[k] ^= x[k] < crossing;
  }
}

HA_INLINE Vec shade(Vec squared, Ints inside, float sharpness, i64 mode) {
  if (mode == kHardMask) return inside ? broadcast(1) : broadcast(-1);
  const Vec fade = exp(squared * -sharpness);
  return mode == kBoundary ? fade : (inside ? broadcast(1) : fade) / (1 + fade);
}

// With k = r.e / (e.e + eps), which is t eps / (e.e + eps) along the edge and counts as 0 past its ends:
//   dD/du = 2 (r - k e),   dD/de = -2 (t r + k (u - 2 t e)).
HA_INLINE void edge_backward(const float* vertices, i64 count, i64 i, float x, float y, double slope,
                             double* sums) {
  const Edge e(vertices, count, i);
  const float ux = x - e.ax, uy = y - e.ay, along = (ux * e.ex + uy * e.ey) * e.inverse;
  const float t = std::min(std::max(along, 0.0f), 1.0f), k = t == along ? t * kEps * e.inverse : 0;
  const float rx = along > 1 ? x - e.bx : ux - t * e.ex, ry = along > 1 ? y - e.by : uy - t * e.ey;
  const float d_bx = t * rx + k * (ux - 2 * t * e.ex), d_by = t * ry + k * (uy - 2 * t * e.ey);
  sums[2 * i] -= 2 * slope * (rx - k * e.ex - d_bx);
  sums[2 * i + 1] -= 2 * slope * (ry - k * e.ey - d_by);
  sums[2 * e.next] -= 2 * slope * d_bx;
  sums[2 * e.next + 1] -= 2 * slope * d_by;
}

}  // namespace

// vertices [polygons, count, 2] -> image and edges [polygons, height, width]
HA_KERNEL(ha_polygon_forward, const float* vertices, float* image, int32_t* edges, i64 polygons, i64 count,
          i64 width, i64 height, double tau, i64 mode) {
  const float sharpness = 1 / tau;
  return parallel_for(polygons * height, row_grain(width * count), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const float* own = vertices + row / height * count * 2;
      const float y = row % height;
      for (i64 left = 0; left < width; left += kRun * kLanes) {
        Vec x[kRun], least[kRun];
        Ints nearest[kRun], inside[kRun] = {};
        for (i64 k = 0; k < kRun; ++k) {
          x[k] = to_float(indices()) + float(left + k * kLanes);
          least[k] = broadcast(kFar);
          nearest[k] = Ints{} - (mode != kHardMask);
        }
        if (mode != kHardMask) find_nearest(own, count, x, y, least, nearest);
        if (mode != kBoundary) find_inside(own, count, x, y, inside);
        each_vector(0, std::min(kRun * kLanes, width - left), [&](i64 i, i64 n) HA_LAMBDA {
          const i64 k = i / kLanes, at = row * width + left + i;
          store(image + at, shade(least[k], inside[k], sharpness, mode), n);
          std::memcpy(edges + at, &nearest[k], n * sizeof(int32_t));
        });
      }
    }
  });
}

// `sums` [polygons, bands, count, 2] arrives zeroed. Each band of rows has its own, so the order of the
// additions does not depend on the threads.
// The derivative of the image by D is that of the mask if `logistic`, otherwise that of the boundary.
HA_KERNEL(ha_polygon_backward, const float* grad, const float* image, const int32_t* edges,
          const float* vertices, double* sums, float* result, i64 polygons, i64 bands, i64 count, i64 width,
          i64 height, double tau, i64 logistic) {
  const float sharpness = 1 / tau;
  const Status status =
      parallel_for(polygons * bands, row_grain(width * height / bands), [&](i64 begin, i64 end) {
        for (i64 job = begin; job < end; ++job) {
          const i64 polygon = job / bands, band = job % bands;
          for (i64 y = band * height / bands; y < (band + 1) * height / bands; ++y) {
            const i64 row = (polygon * height + y) * width;
            each_vector(0, width, [&](i64 x, i64 n) HA_LAMBDA {
              const Vec value = load(image + row + x, n);
              const Vec factor = logistic ? (value >= 0.5f ? value : -value) * (1 - value) : -value;
              const Vec slope = load(grad + row + x, n) * factor * sharpness;
              if (!any(slope != 0)) return;
              for (i64 i = 0; i < n; ++i)
                if (const i64 edge = edges[row + x + i]; edge >= 0 && edge < count)
                  edge_backward(vertices + polygon * count * 2, count, edge, x + i, y, slope[i],
                                sums + job * count * 2);
            });
          }
        }
      });
  for (i64 polygon = 0; polygon < polygons; ++polygon)
    for (i64 i = 0; i < count * 2; ++i) {
      double total = 0;
      for (i64 band = 0; band < bands; ++band) total += sums[(polygon * bands + band) * count * 2 + i];
      result[polygon * count * 2 + i] = total;
    }
  return status;
}

}  // namespace ha
