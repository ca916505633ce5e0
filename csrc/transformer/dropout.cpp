// y = x * keep * scale (+ residual). Whether a value is kept depends only on the seed and its index, so no
// mask is stored, and backward is the same kernel. The reference in hyperacc/ops/transformer/dropout/ defines
// the hash.
#include "core/common.h"

namespace ha {

// A value is kept where the upper 31 bits of its hash are at least `threshold`.
HA_KERNEL(ha_dropout, const void* x, const void* residual, void* y, const i64* seed, i64 count, i64 threshold,
          double scale, i64 dtype) {
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_spans(1, count, [&](i64, i64 begin, i64 end) {
      const T* xs = static_cast<const T*>(x);
      const T* added = static_cast<const T*>(residual);
      T* ys = static_cast<T*>(y);
      // A span never crosses a multiple of 2^32, so the upper half of the index is the same throughout.
      const uint32_t low_key = *seed, high_key = (*seed >> 32) + (begin >> 32);
      const int32_t least = threshold;
      const Vec kept = broadcast(scale);
      const auto drop = [=](const Vec* in, Vec* out, Bits index) HA_LAMBDA {
        Bits h = (index ^ low_key) * 0xED5AD4BB;
        h = ((h ^ (h >> 16)) + high_key) * 0xAC4C1B51;
        h = (h ^ (h >> 15)) * 0x31848BAB;
        out[0] = in[0] * (least > (Ints)(h >> 1) ? Vec{} : kept);
      };
      if (!added) return map_values<T>(begin, end, {xs}, {ys}, drop);
      map_values<T>(begin, end, {xs, added}, {ys}, [=](const Vec* in, Vec* out, Bits index) HA_LAMBDA {
        drop(in, out, index);
        out[0] += in[1];
      });
    });
  });
}

}  // namespace ha
