// A splat is a Gaussian on the screen: a row of its centre, conic, opacity, depth and radius. The columns and
// the tile size mirror the constants in hyperacc/ops/perception/rasterizer/gaussians/.
#pragma once

#include "perception/raster_lanes.h"

namespace ha {

enum Field : i64 { kX, kY, kXX, kXY, kYY, kOpacity, kDepth, kRadius, kFields };

constexpr i64 kTile = 16;
inline i64 tiles_in(i64 pixels) { return (pixels + kTile - 1) / kTile; }

// `value` rounded down into [0, limit]. NaN gives 0.
HA_INLINE i64 floor_within(float value, i64 limit) {
  return std::min(limit, i64(std::min(0x1p40f, std::max(0.0f, value))));
}

}  // namespace ha
