// Sparse4D's deformable aggregation, in float32. With g the group of channel c:
//   out[b, a, c] = sum over points, cameras and levels of
//                  weight[g] * bilinear(features[b, camera, level, c], location)
// A `view` is one point of one anchor, as one camera sees it. Backward gives each thread whole cameras of a
// batch item, so that no two add into one row.
#include "perception/bilinear.h"

namespace ha {
namespace {

struct Sizes {
  i64 batch, rows, channels, anchors, points, cameras, levels, groups;
};

// The four neighbours of a location on one level. One that is off the map has row -1.
struct Corners {
  i64 rows[4];
  float coefficients[4], fraction_x, fraction_y;
};

struct Inputs : Sizes {
  const float* features;
  const i64 *shapes, *starts;
  const float *locations, *weights;

  HA_INLINE bool is_seen(i64 view) const {
    const float x = locations[2 * view], y = locations[2 * view + 1];
    return x > 0 && x < 1 && y > 0 && y < 1;
  }

  // `map` is camera * levels + level.
  HA_INLINE Corners corners(i64 item, i64 view, i64 map) const {
    const i64 height = shapes[2 * map], width = shapes[2 * map + 1];
    const Cells at = cells(load(locations + 2 * view, 2), Vec{float(width), float(height)});
    Corners found{{}, {}, at.fraction[0], at.fraction[1]};
    for (i64 k = 0; k < 4; ++k) {
      const i64 x = at.index[0] + k % 2, y = at.index[1] + k / 2;
      const bool inside = x >= 0 && x < width && y >= 0 && y < height;
      found.rows[k] = inside ? item * rows + starts[map] + y * width + x : -1;
      found.coefficients[k] = (k % 2 ? found.fraction_x : 1 - found.fraction_x) *
                              (k / 2 ? found.fraction_y : 1 - found.fraction_y);
    }
    return found;
  }

  // True if each camera's rows follow those of the one before.
  bool cameras_are_disjoint() const {
    for (i64 map = 1; map < cameras * levels; ++map)
      if (starts[map] < starts[map - 1] + shapes[2 * map - 2] * shapes[2 * map - 1]) return false;
    return true;
  }
};

void aggregate(const Inputs& in, i64 anchor, const float* zeros, float* out) {
  const i64 group_size = in.channels / in.groups, views = in.points * in.cameras;
  std::fill_n(out, in.channels, 0.0f);
  for (i64 view = anchor * views; view < (anchor + 1) * views; ++view) {
    if (!in.is_seen(view)) continue;
    for (i64 level = 0; level < in.levels; ++level) {
      const Corners at = in.corners(anchor / in.anchors, view, view % in.cameras * in.levels + level);
      const float* from[4];
      for (i64 k = 0; k < 4; ++k) from[k] = at.rows[k] < 0 ? zeros : in.features + at.rows[k] * in.channels;
      for (i64 group = 0; group < in.groups; ++group) {
        const float weight = in.weights[(view * in.levels + level) * in.groups + group];
        each_vector(group * group_size, (group + 1) * group_size, [&](i64 c, i64 n) HA_LAMBDA {
          Vec sample{};
          for (i64 k = 0; k < 4; ++k) sample += at.coefficients[k] * load(from[k] + c, n);
          store(out + c, load(out + c, n) + weight * sample, n);
        });
      }
    }
  }
}

struct Gradients {
  const float* incoming;
  float *features, *locations, *weights;
};

// One level of one view. Corners that are off the map read the first row of `spare`, which is zeros, and add
// their gradients to the second, which is discarded.
HA_INLINE void backward_view(const Inputs& in, const Gradients& d, i64 anchor, i64 view, i64 level,
                             float* spare) {
  const i64 group_size = in.channels / in.groups, map = view % in.cameras * in.levels + level;
  const Corners at = in.corners(anchor / in.anchors, view, map);
  const float *from[4], *grad = d.incoming + anchor * in.channels;
  float *to[4], slope_x = 0, slope_y = 0;
  for (i64 k = 0; k < 4; ++k) {
    from[k] = at.rows[k] < 0 ? spare : in.features + at.rows[k] * in.channels;
    to[k] = at.rows[k] < 0 ? spare + in.channels : d.features + at.rows[k] * in.channels;
  }
  for (i64 group = 0; group < in.groups; ++group) {
    const i64 index = (view * in.levels + level) * in.groups + group;
    const float weight = in.weights[index];
    Vec products[4] = {};
    each_vector(group * group_size, (group + 1) * group_size, [&](i64 c, i64 n) HA_LAMBDA {
      const Vec g = load(grad + c, n), weighted = weight * g;
      for (i64 k = 0; k < 4; ++k) {
        products[k] += g * load(from[k] + c, n);
        store(to[k] + c, load(to[k] + c, n) + at.coefficients[k] * weighted, n);
      }
    });
    float dots[4];
    sum_each(products, dots);
    const Slopes found = slopes(dots, at.fraction_x, at.fraction_y);
    d.weights[index] = found.value;
    slope_x += weight * found.x;
    slope_y += weight * found.y;
  }
  d.locations[2 * view] += slope_x * in.shapes[2 * map + 1];
  d.locations[2 * view + 1] += slope_y * in.shapes[2 * map];
}

// Goes level by level. With `zero`, no other camera shares these rows, and each level's gradient is zeroed
// just before it is summed, so that it stays in cache.
void backward_camera(const Inputs& in, const Gradients& d, i64 item, i64 camera, bool zero, float* spare) {
  const i64 first = item * in.anchors * in.points;
  for (i64 level = 0; level < in.levels; ++level) {
    if (const i64 map = camera * in.levels + level; zero) {
      const i64 begin = map ? in.starts[map] : 0;
      const i64 end = map + 1 < in.cameras * in.levels ? in.starts[map + 1] : in.rows;
      std::fill_n(d.features + (item * in.rows + begin) * in.channels, (end - begin) * in.channels, 0.0f);
    }
    for (i64 point = first; point < first + in.anchors * in.points; ++point) {
      const i64 view = point * in.cameras + camera;
      if (level == 0) {
        std::fill_n(d.locations + 2 * view, 2, 0.0f);
        std::fill_n(d.weights + view * in.levels * in.groups, in.levels * in.groups, 0.0f);
      }
      if (in.is_seen(view)) backward_view(in, d, point / in.points, view, level, spare);
    }
  }
}

}  // namespace

HA_KERNEL(ha_deform_agg_forward, const Sizes* sizes, const float* features, const i64* shapes,
          const i64* starts, const float* locations, const float* weights, float* out) {
  const Inputs in{*sizes, features, shapes, starts, locations, weights};
  if (!levels_fit(shapes, starts, in.cameras * in.levels, in.rows)) return kBadIndex;
  const Scratch<float> zeros(in.channels);
  if (!zeros) return kNoMemory;
  return parallel_for(in.batch * in.anchors, row_grain(in.points * in.levels * in.channels),
                      [&](i64 begin, i64 end) {
                        for (i64 anchor = begin; anchor < end; ++anchor)
                          aggregate(in, anchor, zeros, out + anchor * in.channels);
                      });
}

HA_KERNEL(ha_deform_agg_backward, const Sizes* sizes, const float* features, const i64* shapes,
          const i64* starts, const float* locations, const float* weights, const float* grad,
          float* grad_features, float* grad_locations, float* grad_weights) {
  const Inputs in{*sizes, features, shapes, starts, locations, weights};
  if (!levels_fit(shapes, starts, in.cameras * in.levels, in.rows)) return kBadIndex;
  const Gradients d{grad, grad_features, grad_locations, grad_weights};
  const bool disjoint = in.cameras_are_disjoint();
  const i64 cameras_per_task = disjoint ? 1 : in.cameras, tasks = in.batch * in.cameras / cameras_per_task;
  const Scratch<float> spare(tasks * 2 * in.channels);
  if (!spare) return kNoMemory;
  return parallel_for(tasks, 1, [&](i64 begin, i64 end) {
    for (i64 i = begin * cameras_per_task; i < end * cameras_per_task; ++i) {
      const i64 item = i / in.cameras, camera = i % in.cameras;
      if (!disjoint && camera == 0)
        std::fill_n(grad_features + item * in.rows * in.channels, in.rows * in.channels, 0.0f);
      backward_camera(in, d, item, camera, disjoint, spare + begin * 2 * in.channels);
    }
  });
}

}  // namespace ha
