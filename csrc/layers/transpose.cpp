// Transposes each float32 matrix of a batch, which moves images into channels_last or out of it.
#include "core/common.h"

namespace ha {

// A task takes a block of this side, so that it uses whole cache lines of both matrices.
constexpr i64 kBlockSide = 64;

HA_INLINE void transpose_square(const float* from, i64 from_stride, float* to, i64 to_stride, i64 rows,
                                i64 columns) {
  Vec square[kLanes];
  for (i64 i = 0; i < kLanes; ++i) square[i] = i < rows ? load(from + i * from_stride, columns) : Vec{};
  transpose(square);
  for (i64 j = 0; j < columns; ++j) store(to + j * to_stride, square[j], rows);
}

// For matrices with only kFew rows, or else kFew columns, which would fill little of a square: the colours of
// an image, or the positions of a 1-D filter. With that size constant, the compiler vectorises the copy.
template <i64 kFew>
Status transpose_thin(const float* source, float* target, i64 batch, i64 rows, i64 columns) {
  const i64 length = rows * columns / kFew, pieces = (length + kGrain - 1) / kGrain;
  return parallel_for(batch * pieces, row_grain(length * kFew), [=](i64 begin, i64 end) {
    for (i64 piece = begin; piece < end; ++piece) {
      const float* __restrict from = source + piece / pieces * length * kFew;
      float* __restrict to = target + piece / pieces * length * kFew;
      const i64 first = piece % pieces * kGrain, last = std::min(length, first + kGrain);
      if (rows == kFew)
        for (i64 i = first; i < last; ++i)
          for (i64 k = 0; k < kFew; ++k) to[i * kFew + k] = from[k * length + i];
      else
        for (i64 i = first; i < last; ++i)
          for (i64 k = 0; k < kFew; ++k) to[k * length + i] = from[i * kFew + k];
    }
  });
}

HA_KERNEL(ha_transpose, const float* source, float* target, i64 batch, i64 rows, i64 columns) {
  switch (std::min(rows, columns)) {
    case 2: return transpose_thin<2>(source, target, batch, rows, columns);
    case 3: return transpose_thin<3>(source, target, batch, rows, columns);
    case 4: return transpose_thin<4>(source, target, batch, rows, columns);
  }
  const i64 down = (rows + kBlockSide - 1) / kBlockSide, across = (columns + kBlockSide - 1) / kBlockSide;
  return parallel_for(batch * down * across, row_grain(kBlockSide * kBlockSide), [=](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block) {
      const i64 start = block / (down * across) * rows * columns;
      const i64 top = block / across % down * kBlockSide, left = block % across * kBlockSide;
      for (i64 i = top; i < std::min(rows, top + kBlockSide); i += kLanes)
        for (i64 j = left; j < std::min(columns, left + kBlockSide); j += kLanes) {
          const float* from = source + start + i * columns + j;
          float* to = target + start + j * rows + i;
          // The processor's own prefetcher cannot follow so many rows. These fetch the next block's square.
          for (i64 k = 0; j % 16 == 0 && k < kLanes; ++k) __builtin_prefetch(from + k * columns + kBlockSide);
          for (i64 k = 0; i % 16 == 0 && k < kLanes; ++k) __builtin_prefetch(to + (k + kBlockSide) * rows, 1);
          if (i + kLanes <= rows && j + kLanes <= columns)
            transpose_square(from, columns, to, rows, kLanes, kLanes);
          else
            transpose_square(from, columns, to, rows, std::min(kLanes, rows - i),
                             std::min(kLanes, columns - j));
        }
    }
  });
}

}  // namespace ha
