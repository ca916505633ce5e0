// Tile transforms of Winograd's F(4x4, 3x3) in float32, and their adjoints. The GEMMs between them are in
// winograd_gemm.cpp. Images are [N, H, W, C], and transformed tiles are [36, tiles, C] with a padded first
// stride.
//
// Y = A' [(G g G') * (B' d B)] A, interpolating at 0, 1, -1, 1/2, -2 and infinity. These points round less
// than the usual 0, +-1, +-2.
#include "core/common.h"

namespace ha {
namespace {

// B' for the six input pixels of a tile, and A for its four output pixels. Each adjoint is the transpose.
template <int kSide>
constexpr float kMatrix[6][kSide] = {};
template <>
constexpr float kMatrix<6>[6][6] = {{1, -1.5f, -2, 1.5f, 1, 0}, {0, -1, 0.5f, 2.5f, 1, 0},
                                    {0, 1, -2.5f, 0.5f, 1, 0},  {0, -2, -1, 2, 1, 0},
                                    {0, 0.5f, -1, -0.5f, 1, 0}, {0, 1, -1.5f, -2, 1.5f, 1}};
template <>
constexpr float kMatrix<4>[6][4] = {{1, 0, 0, 0},   {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 0.5f, 0.25f, 0.125f},
                                    {1, -2, 4, -8}, {0, 0, 0, 1}};

// Filled by `Winograd._transform` in hyperacc/ops/layers/conv/winograd.py.
// Tile (ty, tx) starts at pixel (4 ty - pad_h, 4 tx - pad_w).
struct Geometry {
  i64 n, c, h, w, tiles_h, tiles_w, pad_h, pad_w, plane;
};

// Multiplies one line by the matrix or its transpose. Once unrolled, zero entries cost nothing.
template <int kSide, bool kTransposed, class Read, class Write>
HA_INLINE void transform_line(Read read, Write write) {
  constexpr int kIn = kTransposed ? 6 : kSide, kOut = kTransposed ? kSide : 6;
  Vec in[kIn];
#pragma GCC unroll 6
  for (int i = 0; i < kIn; ++i) in[i] = read(i);
#pragma GCC unroll 6
  for (int o = 0; o < kOut; ++o) {
    Vec total = -Vec{};  // -0 + x is exactly x, so the compiler drops the first addition
#pragma GCC unroll 6
    for (int i = 0; i < kIn; ++i)
      if (const float m = kTransposed ? kMatrix<kSide>[i][o] : kMatrix<kSide>[o][i]; m != 0)
        total += m * in[i];
    write(o, total);
  }
}

// Image to tiles, or with kBack tiles to image. Going back, six-pixel tiles overlap and add to the image.
template <int kSide, bool kBack>
HA_INLINE void transform_tile(float* image, float* tile, i64 top, i64 left, const Geometry& g) {
  each_vector(0, g.c, [&](i64 c, i64 n) HA_LAMBDA {
    const auto pixel = [&](int y, int x) HA_LAMBDA {
      const bool inside = uint64_t(top + y) < uint64_t(g.h) && uint64_t(left + x) < uint64_t(g.w);
      return inside ? image + ((top + y) * g.w + left + x) * g.c + c : nullptr;
    };
    Vec half[6][6];
    for (int y = 0; y < (kBack ? 6 : kSide); ++y)
      transform_line<kSide, kBack>(
          [&](int x) HA_LAMBDA {
            const float* from = kBack ? tile + (y * 6 + x) * g.plane + c : pixel(y, x);
            return kBack || from ? load(from, n) : Vec{};
          },
          [&](int x, Vec v) HA_LAMBDA { half[y][x] = v; });
    for (int x = 0; x < (kBack ? kSide : 6); ++x)
      transform_line<kSide, kBack>([&](int y) HA_LAMBDA { return half[y][x]; },
                                   [&](int y, Vec v) HA_LAMBDA {
                                     float* to = kBack ? pixel(y, x) : tile + (y * 6 + x) * g.plane + c;
                                     if (!kBack || to)
                                       store(to, kBack && kSide == 6 ? v + load(to, n) : v, n);
                                   });
  });
}

template <int kSide, bool kBack>
Status transform(float* images, float* tiles, const Geometry g) {
  // Rows of overlapping tiles write to the same pixels, so there one thread takes a whole image.
  const i64 rows_each = kBack && kSide == 6 ? g.tiles_h : 1;
  return parallel_for(g.n * g.tiles_h / rows_each, 1, [&](i64 begin, i64 end) {
    for (i64 row = begin * rows_each; row < end * rows_each; ++row) {
      float* image = images + row / g.tiles_h * g.h * g.w * g.c;
      if (kBack && kSide == 6 && row % g.tiles_h == 0) std::fill_n(image, g.h * g.w * g.c, 0.0f);
      for (i64 tx = 0; tx < g.tiles_w; ++tx)
        transform_tile<kSide, kBack>(image, tiles + (row * g.tiles_w + tx) * g.c,
                                     row % g.tiles_h * 4 - g.pad_h, tx * 4 - g.pad_w, g);
    }
  });
}

}  // namespace

HA_KERNEL(ha_winograd_transform, float* images, float* tiles, i64 side, i64 back, const Geometry* g) {
  if (side == 6) return back ? transform<6, true>(images, tiles, *g) : transform<6, false>(images, tiles, *g);
  return back ? transform<4, true>(images, tiles, *g) : transform<4, false>(images, tiles, *g);
}

}  // namespace ha
