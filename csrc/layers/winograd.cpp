// Tile transforms of Winograd's F(4x4, 3x3) in float32, and their adjoints. The GEMMs between them are in
// winograd_gemm.cpp. Images are [N, H, W, C], and transformed tiles are [36, tiles, C] with a padded first
// stride.
//
// Y = A' [(G g G') * (B' d B)] A, interpolating at 0, 1, -1, 1/2, -2 and infinity. These points round less
// than the usual 0, +-1, +-2.
#include "core/scratch.h"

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

// Image to tiles, or with kBack tiles to image. Going back, six-pixel tiles overlap and add to the image, and
// four-pixel ones get the bias. `pixels` are the tile's in the image. Beyond its border, they point at zeros
// or, going back, at spare memory.
template <int kSide, bool kBack>
HA_INLINE void transform_tile(float* const (&pixels)[kSide][kSide], float* tile, const float* bias,
                              i64 channels, i64 plane) {
  each_vector(0, channels, [&](i64 c, i64 n) HA_LAMBDA {
    Vec half[6][6];
#pragma GCC unroll 6
    for (int y = 0; y < (kBack ? 6 : kSide); ++y)
      transform_line<kSide, kBack>(
          [&](int x) HA_LAMBDA { return load((kBack ? tile + (y * 6 + x) * plane : pixels[y][x]) + c, n); },
          [&](int x, Vec v) HA_LAMBDA { half[y][x] = v; });
#pragma GCC unroll 6
    for (int x = 0; x < (kBack ? kSide : 6); ++x)
      transform_line<kSide, kBack>([&](int y) HA_LAMBDA { return half[y][x]; },
                                   [&](int y, Vec v) HA_LAMBDA {
                                     float* to = (kBack ? pixels[y][x] : tile + (y * 6 + x) * plane) + c;
                                     store(to, kBack ? v + load(kSide == 6 ? to : bias + c, n) : v, n);
                                   });
  });
}

template <int kSide, bool kBack>
Status transform(float* images, float* tiles, const float* bias, const Geometry g) {
  // Rows of overlapping tiles write to the same pixels, so there one thread takes a whole image.
  constexpr bool kOverlaps = kBack && kSide == 6;
  const i64 rows_each = kOverlaps ? g.tiles_h : 1, line = g.w * g.c;
  std::atomic<bool> out_of_memory{false};
  const Status status = parallel_for(g.n * g.tiles_h / rows_each, 1, [&](i64 begin, i64 end) {
    const Scratch<float> zeros(2 * g.c);
    if (!zeros) return void(out_of_memory = true);
    float* outside = zeros + (kBack ? g.c : 0);
    for (i64 row = begin * rows_each; row < end * rows_each; ++row) {
      float* image = images + row / g.tiles_h * g.h * line;
      const i64 ty = row % g.tiles_h, top = ty * 4 - g.pad_h;
      if (kOverlaps) {  // clears the lines that these tiles are the first to reach
        const i64 first = ty ? std::min(top + 2, g.h) : 0, last = std::min(top + 6, g.h);
        std::fill(image + first * line, image + last * line, 0.0f);
      }
      for (i64 tx = 0, left = -g.pad_w; tx < g.tiles_w; ++tx, left += 4) {
        float* pixels[kSide][kSide];
        for (i64 y = 0; y < kSide; ++y)
          for (i64 x = 0; x < kSide; ++x) {
            const bool inside = uint64_t(top + y) < uint64_t(g.h) && uint64_t(left + x) < uint64_t(g.w);
            pixels[y][x] = inside ? image + (top + y) * line + (left + x) * g.c : outside;
          }
        transform_tile<kSide, kBack>(pixels, tiles + (row * g.tiles_w + tx) * g.c, bias ? bias : zeros, g.c,
                                     g.plane);
      }
    }
  });
  return out_of_memory ? kNoMemory : status;
}

}  // namespace

// `bias` may be null.
HA_KERNEL(ha_winograd_transform, float* images, float* tiles, const float* bias, i64 side, i64 back,
          const Geometry* g) {
  if (side == 6) return (back ? transform<6, true> : transform<6, false>)(images, tiles, bias, *g);
  return (back ? transform<4, true> : transform<4, false>)(images, tiles, bias, *g);
}

}  // namespace ha
