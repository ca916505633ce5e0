// Convolution of an input with few channels, such as a network's first. One kernel position would make too
// short a sum for a GEMM, so each output pixel's whole window is copied into a row, a few at a time (im2col).
#include "layers/conv.h"

namespace ha {
namespace {

// The pixels whose windows are held at a time. The slack takes the end of the last whole vector.
constexpr i64 kPatches = 192;

struct PatchSpace : Workspace {
  float patches[kPatches * kDepth + kLanes];
};

// Writes the windows of `count` output pixels, from number `first` on.
void gather(const float* x, float* to, i64 first, i64 count, const Geometry g) {
  const i64 line = g.kernel_w * g.c, row = g.w * g.c;
  // From a window's first value to the end of its last whole vector, and the last such start in the input.
  const i64 reach = (g.kernel_h - 1) * row + line + kLanes, last_start = g.n * g.h * row - reach;
  i64 column = first % g.out_w, y = first / g.out_w % g.out_h, image = first / g.out_w / g.out_h;
  for (; count > 0; --count, to += g.kernel_h * line) {
    const i64 top = y * g.stride_h - g.pad_h, left = (column * g.stride_w - g.pad_w) * g.c;
    const i64 start = (image * g.h + top) * row + left;
    if (top >= 0 && top + g.kernel_h <= g.h && left >= 0 && left + line <= row && start <= last_start) {
      // A line's last vector runs into the next line, so the last vectors go first.
      for (i64 i = (line - 1) / kLanes * kLanes; i >= 0; i -= kLanes)
        for (i64 ky = 0; ky < g.kernel_h; ++ky) store(to + ky * line + i, load(x + start + ky * row + i));
    } else {
      const i64 begin = std::clamp<i64>(-left, 0, line), end = std::clamp<i64>(row - left, begin, line);
      std::fill_n(to, g.kernel_h * line, 0.0f);
      for (i64 ky = std::max<i64>(-top, 0); begin < end && ky < std::min(g.kernel_h, g.h - top); ++ky)
        std::copy_n(x + (start + ky * row + begin), end - begin, to + ky * line + begin);
    }
    if (++column < g.out_w) continue;
    column = 0;
    if (++y == g.out_h) y = 0, ++image;
  }
}

bool fits(const Geometry& g) { return g.groups == 1 && g.filter_size() <= kBlock / kStripDepth; }

}  // namespace

// `bias` may be null.
HA_KERNEL(ha_patches_forward, const float* x, const float* weight, const float* bias, float* y,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  if (!fits(g)) return kUnsupported;
  const i64 depth = g.filter_size(), pixels = g.n * g.out_h * g.out_w;
  const i64 width = even_piece(g.out_c, kBlock / depth, kPanel), blocks = ceil_div(g.out_c, width);
  const i64 parts = parts_for(blocks, g.threads);
  return parallel_gemms<PatchSpace>(blocks * parts, [&](PatchSpace& space, i64 task) {
    const i64 n = task % blocks * width, size = std::min(width, g.out_c - n), part = task / blocks;
    pack(space.block, depth, size, weight + n * depth, 1, depth);
    for (i64 pixel = pixels * part / parts, last = pixels * (part + 1) / parts; pixel < last;) {
      const i64 count = std::min(kPatches, last - pixel);
      gather(x, space.patches, pixel, count, g);
      i64 patch = 0;
      gemm(count, space.block, depth, size, bias, [&]() HA_LAMBDA {
        float* to = y + pixel++ * g.out_c + n;
        if (bias) std::copy_n(bias + n, size, to);
        return std::pair(space.patches + patch++ * depth, to);
      });
    }
  });
}

// `partial` holds a weight for each split, which sums its own range of the output's pixels.
HA_KERNEL(ha_patches_weight_grad, const float* grad, const float* x, float* partial, i64 splits,
          const Geometry* geometry) {
  const Geometry g = *geometry;
  const i64 width = g.filter_size(), pixels = g.n * g.out_h * g.out_w;
  if (!fits(g) || splits > pixels) return kUnsupported;
  return parallel_gemms<PatchSpace>(splits, [&](PatchSpace& space, i64 split) {
    const i64 first = pixels * split / splits, last = pixels * (split + 1) / splits;
    for (i64 pixel = first; pixel < last;) {
      const i64 count = std::min(kPatches, last - pixel);
      gather(x, space.patches, pixel, count, g);
      i64 patch = 0;
      sum_outer_products(
          space, count, g.out_c, width, pixel > first, partial + split * g.out_c * width, width,
          [&]() HA_LAMBDA { return Term{grad + pixel++ * g.out_c, space.patches + patch++ * width}; });
    }
  });
}

}  // namespace ha
