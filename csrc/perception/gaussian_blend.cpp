// Blends each tile's Gaussians front to back. With d the offset from a pixel to the centre, and T the
// transmittance:
//   alpha = min(0.99, opacity exp(-d' conic d / 2))
//   value += alpha T (r, g, b, 1 / depth),   T *= 1 - alpha
// A pixel skips alpha < 1/255, and stops before T would fall below 1e-4. A vector is a block 4 pixels wide.

#include "perception/gaussian_splat.h"

namespace ha {
namespace {

using namespace lanes;

constexpr float kMaxAlpha = 0.99f, kMinAlpha = 1.0f / 255, kMinTransmittance = 1e-4f;
constexpr i64 kWide = 4, kTall = kLanes / kWide, kAcross = kTile / kWide, kBlocks = kTile * kTile / kLanes;
constexpr i64 kValues = 4;
constexpr i64 kSums = kRadius + 3;  // gradients for each entry of a list: the splat's fields, then the colour

struct Lists {
  const float *splats, *colors;
  const i64* offsets;
  const int32_t* ids;
  i64 count, entries, width, height;

  i64 tiles() const { return tiles_in(width) * tiles_in(height); }

  bool are_valid() const {
    bool valid = offsets[0] >= 0 && offsets[tiles()] <= entries;
    for (i64 tile = 0; tile < tiles(); ++tile) valid &= offsets[tile] <= offsets[tile + 1];
    for (i64 i = 0; i < entries; ++i) valid &= (ids[i] >= 0) & (ids[i] < count);
    return valid;
  }

  HA_INLINE void prefetch(i64 entry) const {
    const i64 id = ids[std::clamp<i64>(entry, 0, entries - 1)];
    __builtin_prefetch(splats + kFields * id);
    __builtin_prefetch(colors + 3 * id);
  }
};

struct Tile {
  i64 left, top, width, height, stride, first, last;

  Tile(const Lists& lists, i64 index)
      : left(index % tiles_in(lists.width) * kTile),
        top(index / tiles_in(lists.width) * kTile),
        width(std::min(kTile, lists.width - left)),
        height(std::min(kTile, lists.height - top)),
        stride(lists.width),
        first(lists.offsets[index]),
        last(lists.offsets[index + 1]) {}

  // Calls body(block, lane, offset in a plane) for the pixels that lie in the image.
  template <class Body>
  HA_INLINE void each_pixel(Body body) const {
    for (i64 y = 0; y < height; ++y)
      for (i64 x = 0; x < width; ++x)
        body(y / kTall * kAcross + x / kWide, y % kTall * kWide + x % kWide, (top + y) * stride + left + x);
  }
};

struct Splat {
  float x, y, xx, xy, yy, opacity, values[kValues];
  i64 left = 0, right = kAcross, top = 0, bottom = kTile / kTall;  // the blocks where alpha can reach 1/255

  HA_INLINE Splat(const Lists& lists, const Tile& tile, i64 entry) {
    const float *s = lists.splats + kFields * lists.ids[entry],
                *color = lists.colors + i64(3) * lists.ids[entry];
    x = s[kX] - tile.left;
    y = s[kY] - tile.top;
    xx = s[kXX];
    xy = s[kXY];
    yy = s[kYY];
    opacity = s[kOpacity];
    std::copy_n(color, 3, values);
    values[3] = 1 / s[kDepth];
    const float det = xx * yy - xy * xy, peak = opacity * 255;
    // The extent of a very thin ellipse is lost in rounding, so that one is tried on every block.
    if (!(det > 1e-4f * xx * yy && xx > 0)) return;
    // alpha reaches 1/255 where d' conic d <= 2 ln(peak). A float's bits / 2^23 - 127 are at most 0.087 below
    // its binary logarithm, and 1.4 > 2 ln 2, so `reach` errs on the large side.
    int32_t bits;
    std::memcpy(&bits, &peak, sizeof bits);
    const float reach = std::max(0.0f, bits * 0x1p-23f - 126.9f) * 1.4f / det;
    const float wide = std::sqrt(reach * yy), tall = std::sqrt(reach * xx);
    left = floor_within((x - wide + 1) / kWide, right);
    right = floor_within((x + wide) / kWide + 1, right);
    top = floor_within((y - tall + 1) / kTall, bottom);
    bottom = floor_within((y + tall) / kTall + 1, bottom);
  }

  HA_INLINE bool misses() const { return left >= right || top >= bottom; }

  // Calls body(block, dx, dy, falloff, alpha), where alpha is zero for the pixels that skip this Gaussian.
  template <class Body>
  HA_INLINE void each_block(Body body) const {
    const Vec lane_x = to_float(indices() % kWide), lane_y = to_float(indices() / kWide);
    for (i64 row = top; row < bottom; ++row) {
      const Vec dy = y - (lane_y + float(row * kTall)), linear = -xy * dy, constant = -0.5f * yy * dy * dy;
      for (i64 column = left; column < right; ++column) {
        const Vec dx = x - (lane_x + float(column * kWide));
        const Vec power = (-0.5f * xx * dx + linear) * dx + constant;
        const Vec falloff = exp(clamp_min(-20, power)), alpha = clamp_max(kMaxAlpha, opacity * falloff);
        body(row * kAcross + column, dx, dy, falloff, (alpha >= kMinAlpha) & (power <= 0) ? alpha : Vec{});
      }
    }
  }
};

void blend(const Lists& lists, const Tile& tile, float* planes, float* final_transmittance, int32_t* stops) {
  Vec values[kBlocks][kValues] = {}, transmittance[kBlocks];
  Ints active[kBlocks] = {}, stop[kBlocks] = {};  // stop: one past the last entry that the pixel took
  std::fill_n(transmittance, kBlocks, broadcast(1));
  tile.each_pixel([&](i64 block, i64 lane, i64) { active[block][lane] = -1; });
  for (i64 i = 0; i < tile.last - tile.first; ++i) {
    if (i % 16 == 15 && std::none_of(active, active + kBlocks, [](Ints mask) { return any(mask); })) break;
    lists.prefetch(tile.first + i + 8);
    const Splat s(lists, tile, tile.first + i);
    s.each_block([&](i64 block, Vec, Vec, Vec, Vec alpha) HA_LAMBDA {
      const Vec after = transmittance[block] * (1 - alpha);
      const Ints still_active = active[block] &= after >= kMinTransmittance;
      const Vec weight = still_active ? alpha * transmittance[block] : Vec{};
      for (i64 c = 0; c < kValues; ++c) values[block][c] += weight * s.values[c];
      transmittance[block] = still_active ? after : transmittance[block];
      stop[block] = weight > 0 ? Ints{} + int32_t(i + 1) : stop[block];
    });
  }
  const i64 plane = lists.width * lists.height;
  tile.each_pixel([&](i64 block, i64 lane, i64 at) {
    for (i64 c = 0; c < kValues; ++c) planes[c * plane + at] = values[block][c][lane];
    planes[kValues * plane + at] = final_transmittance[at] = transmittance[block][lane];
    stops[at] = stop[block][lane];
  });
}

// Goes back to front. With `behind` the sum of grad.value alpha T over what lies behind a Gaussian,
// background included:
//   dL/dalpha = T grad.value - behind / (1 - alpha).
// Returns how many entries of the list have their sums written; no pixel took the others.
i64 blend_backward(const Lists& lists, const Tile& tile, const float* grad, const float* final_transmittance,
                   const int32_t* stops, float* sums) {
  Vec g[kBlocks][kValues] = {}, transmittance[kBlocks] = {}, behind[kBlocks] = {};
  Ints stop[kBlocks] = {};
  const i64 plane = lists.width * lists.height;
  i64 taken = 0;
  tile.each_pixel([&](i64 block, i64 lane, i64 at) {
    for (i64 c = 0; c < kValues; ++c) g[block][c][lane] = grad[c * plane + at];
    transmittance[block][lane] = final_transmittance[at];
    behind[block][lane] = final_transmittance[at] * grad[kValues * plane + at];
    stop[block][lane] = stops[at];
    taken = std::max<i64>(taken, stops[at]);
  });
  taken = std::min(taken, tile.last - tile.first);
  for (i64 i = taken - 1; i >= 0; --i) {
    lists.prefetch(tile.first + i - 8);
    const Splat s(lists, tile, tile.first + i);
    float* to = sums + kSums * (tile.first + i);
    if (s.misses()) {
      std::fill_n(to, kSums, 0.0f);
      continue;
    }
    Vec d_values[kValues] = {}, total{}, by_x{}, by_y{}, by_xx{}, by_xy{}, by_yy{};
    s.each_block([&](i64 block, Vec dx, Vec dy, Vec falloff, Vec alpha) HA_LAMBDA {
      alpha = stop[block] > int32_t(i) ? alpha : Vec{};
      const Vec inverse = 1 / (1 - alpha), before = transmittance[block] *= inverse, weight = alpha * before;
      Vec grad_dot_value{};
      for (i64 c = 0; c < kValues; ++c) {
        grad_dot_value += g[block][c] * s.values[c];
        d_values[c] += weight * g[block][c];
      }
      const Vec d_alpha = before * grad_dot_value - behind[block] * inverse;
      const Vec d_opacity = (alpha > 0) & (alpha < kMaxAlpha) ? falloff * d_alpha : Vec{};
      behind[block] += weight * grad_dot_value;
      const Vec along_x = d_opacity * dx, along_y = d_opacity * dy;
      total += d_opacity;
      by_x += along_x;
      by_y += along_y;
      by_xx += along_x * dx;
      by_xy += along_x * dy;
      by_yy += along_y * dy;
    });
    const float x = -s.opacity * sum(by_x), y = -s.opacity * sum(by_y);
    to[kX] = s.xx * x + s.xy * y;
    to[kY] = s.xy * x + s.yy * y;
    to[kXX] = -0.5f * s.opacity * sum(by_xx);
    to[kYY] = -0.5f * s.opacity * sum(by_yy);
    to[kXY] = -s.opacity * sum(by_xy);
    to[kOpacity] = sum(total);
    to[kDepth] = -s.values[3] * s.values[3] * sum(d_values[3]);
    for (i64 c = 0; c < 3; ++c) to[kRadius + c] = sum(d_values[c]);
  }
  return taken;
}

// Tiles differ widely in cost, so each thread takes the next that is free.
template <class Body>
Status each_tile(const Lists& lists, Body body) {
  if (!lists.are_valid()) return kBadIndex;
  return parallel_tasks(lists.tiles(), [&](i64 index) { body(index, Tile(lists, index)); });
}

}  // namespace

// planes [5, height, width]: colour, inverse depth and transmittance
HA_KERNEL(ha_gaussian_blend_forward, const Lists* lists, float* planes, float* final_transmittance,
          int32_t* stops) {
  return each_tile(*lists,
                   [&](i64, const Tile& tile) { blend(*lists, tile, planes, final_transmittance, stops); });
}

// `sums` [entries, kSums] and `taken` [tiles] are scratch. The two results arrive zeroed.
HA_KERNEL(ha_gaussian_blend_backward, const Lists* lists, const float* grad, const float* final_transmittance,
          const int32_t* stops, float* sums, i64* taken, float* d_splats, float* d_colors) {
  const Status status = each_tile(*lists, [&](i64 index, const Tile& tile) {
    taken[index] = blend_backward(*lists, tile, grad, final_transmittance, stops, sums);
  });
  if (status != kOk) return status;
  // A thread owns a range of Gaussians and adds their entries in list order, whatever the number of threads.
  return parallel_for(lists->count, kGrain, [&](i64 begin, i64 end) {
    for (i64 tile = 0; tile < lists->tiles(); ++tile)
      for (i64 entry = lists->offsets[tile], last = entry + taken[tile]; entry < last; ++entry) {
        const i64 id = lists->ids[entry];
        if (id < begin || id >= end) continue;
        for (i64 k = 0; k < kRadius; ++k) d_splats[kFields * id + k] += sums[kSums * entry + k];
        for (i64 c = 0; c < 3; ++c) d_colors[3 * id + c] += sums[kSums * entry + kRadius + c];
      }
  });
}

}  // namespace ha
