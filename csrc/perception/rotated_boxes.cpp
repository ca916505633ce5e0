// IoU and non-maximum suppression of rotated boxes, in float64.
// hyperacc/ops/perception/rotated_boxes/__init__.py explains the formula.
#include <numeric>

#include "core/scratch.h"

namespace ha {
namespace {

// An upright rectangle. The default one meets nothing.
struct Bounds {
  double left = INFINITY, right = -INFINITY, low = INFINITY, high = -INFINITY;

  bool meets(const Bounds& b) const {
    return (left < b.right) & (b.left < right) & (low < b.high) & (b.low < high);
  }

  void include(const Bounds& b) {
    *this = {std::min(left, b.left), std::max(right, b.right), std::min(low, b.low), std::max(high, b.high)};
  }
};

// A degenerate box keeps these defaults.
struct Box {
  Bounds bounds;
  double x = 0, y = 0, half_w = 0, half_h = 0, cos = 0, sin = 0;

  double area() const { return 4 * half_w * half_h; }
};

// From x, y, width, height and angle.
Box read_box(const float* values) {
  const double x = values[0], y = values[1], w = values[2], h = values[3], angle = values[4];
  if (!std::isfinite(x + y + w + h + angle) || w * h < 1e-14) return {};
  const double half_w = std::abs(w) / 2, half_h = std::abs(h) / 2, cos = std::cos(angle),
               sin = std::sin(angle);
  const double reach_x = half_w * std::abs(cos) + half_h * std::abs(sin);
  const double reach_y = half_w * std::abs(sin) + half_h * std::abs(cos);
  // One step wider, or a tiny box far from the origin would have no extent.
  const auto below = [](double v) { return std::nextafter(v, -INFINITY); };
  return {{below(x - reach_x), x + reach_x, below(y - reach_y), y + reach_y}, x, y, half_w, half_h, cos, sin};
}

Status read_boxes(const float* values, i64 count, Box* boxes) {
  if (!boxes) return kNoMemory;
  return parallel_for(count, 1024, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) boxes[i] = read_box(values + 5 * i);
  });
}

// The integral of clamp(x) dy along the part of an edge that lies level with the box, in the box's frame.
HA_INLINE double edge_integral(const Box& box, double x, double y, double dx, double dy) {
  const double y0 = std::clamp(y, -box.half_h, box.half_h), y1 = std::clamp(y + dy, -box.half_h, box.half_h);
  if (y0 == y1) return 0;
  const double x0 = x + dx * std::clamp((y0 - y) / dy, 0.0, 1.0);
  const double x1 = x + dx * std::clamp((y1 - y) / dy, 0.0, 1.0);
  const double c0 = std::clamp(x0, -box.half_w, box.half_w), c1 = std::clamp(x1, -box.half_w, box.half_w);
  if (c0 == c1) return c0 * (y1 - y0);
  return (c0 * (c0 - x0) + (c0 + c1) / 2 * (c1 - c0) + c1 * (x1 - c1)) / (x1 - x0) * (y1 - y0);
}

double intersection(const Box& a, const Box& b) {
  const double cos = a.cos * b.cos + a.sin * b.sin, sin = a.cos * b.sin - a.sin * b.cos;
  const double dx = b.x - a.x, dy = b.y - a.y, x = dx * a.cos + dy * a.sin, y = dy * a.cos - dx * a.sin;
  const double c = std::abs(cos), s = std::abs(sin);
  if (std::abs(x) >= a.half_w + b.half_w * c + b.half_h * s ||
      std::abs(y) >= a.half_h + b.half_w * s + b.half_h * c ||
      std::abs(x * cos + y * sin) >= b.half_w + a.half_w * c + a.half_h * s ||
      std::abs(y * cos - x * sin) >= b.half_h + a.half_w * s + a.half_h * c)
    return 0;
  const double ux = b.half_w * cos, uy = b.half_w * sin, vx = -b.half_h * sin, vy = b.half_h * cos;
  const double area = edge_integral(a, x - ux - vx, y - uy - vy, 2 * ux, 2 * uy) +
                      edge_integral(a, x + ux - vx, y + uy - vy, 2 * vx, 2 * vy) +
                      edge_integral(a, x + ux + vx, y + uy + vy, -2 * ux, -2 * uy) +
                      edge_integral(a, x - ux + vx, y - uy + vy, -2 * vx, -2 * vy);
  return std::clamp(area, 0.0, std::min(a.area(), b.area()));
}

HA_INLINE float overlap(const Box& a, const Box& b, bool over_first) {
  if (!a.bounds.meets(b.bounds)) return 0;
  const double shared = intersection(a, b);
  return shared / (over_first ? a.area() : a.area() + b.area() - shared);
}

// A tree of bounds, with which a box finds those near it. Node n has the children 2n + 1 and 2n + 2, which
// halve its range of `order`.
struct Tree {
  static constexpr i64 kLeaf = 16;
  const Box* boxes;
  i64* order;
  Bounds* nodes;

  void build(i64 node, i64 begin, i64 end) const {
    Bounds all, centres;
    for (i64 i = begin; i < end; ++i) {
      const Box& box = boxes[order[i]];
      all.include(box.bounds);
      centres.include({box.x, box.x, box.y, box.y});
    }
    nodes[node] = all;
    if (end - begin <= kLeaf) return;
    const auto axis = centres.right - centres.left > centres.high - centres.low ? &Box::x : &Box::y;
    const i64 middle = (begin + end) / 2;
    std::nth_element(order + begin, order + middle, order + end,
                     [&](i64 a, i64 b) { return boxes[a].*axis < boxes[b].*axis; });
    build(2 * node + 1, begin, middle);
    build(2 * node + 2, middle, end);
  }

  // Calls body(index) for at least every box that meets the bounds.
  template <class Body>
  void each_near(const Bounds& bounds, i64 node, i64 begin, i64 end, Body body) const {
    if (!nodes[node].meets(bounds)) return;
    if (end - begin <= kLeaf) return void(std::for_each(order + begin, order + end, body));
    each_near(bounds, 2 * node + 1, begin, (begin + end) / 2, body);
    each_near(bounds, 2 * node + 2, (begin + end) / 2, end, body);
  }
};

}  // namespace

// first [rows, 5] and second [columns, 5] to out [rows, columns], or with `aligned` to out [rows]
HA_KERNEL(ha_rotated_iou, const float* first, i64 rows, const float* second, i64 columns, i64 over_first,
          i64 aligned, float* out) {
  const Scratch<Box> others(columns);
  if (const Status status = read_boxes(second, columns, others)) return status;
  return parallel_for(rows, aligned ? 1024 : row_grain(columns), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const Box box = read_box(first + 5 * row);
      if (aligned) out[row] = overlap(box, others[row], over_first);
      else
        for (i64 i = 0; i < columns; ++i) out[row * columns + i] = overlap(box, others[i], over_first);
    }
  });
}

// The boxes [count, 5] come best first. Clears `kept` for each whose IoU with a better one that is kept
// exceeds the threshold, which must not be negative.
HA_KERNEL(ha_rotated_nms, const float* values, i64 count, double threshold, bool* kept) {
  const Scratch<Box> boxes(count);
  const Scratch<i64> order(count);
  const Scratch<Bounds> nodes(4 * count / Tree::kLeaf + 1);
  if (!order || !nodes) return kNoMemory;
  if (const Status status = read_boxes(values, count, boxes)) return status;
  std::iota(order + 0, order + count, 0);
  const Tree tree{boxes, order, nodes};
  tree.build(0, 0, count);
  for (i64 best = 0; best < count; ++best)
    if (kept[best])
      tree.each_near(boxes[best].bounds, 0, 0, count, [&](i64 other) {
        if (other > best && kept[other] && overlap(boxes[best], boxes[other], false) > threshold)
          kept[other] = false;
      });
  return kOk;
}

}  // namespace ha
