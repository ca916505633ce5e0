// y = x * keep * scale (+ residual). Whether a value is kept depends only on the seed and its index, so no
// mask is stored, and backward is the same kernel. hyperacc/ops/masking/reference.py defines the hash.
#include "common.h"

namespace ha {
namespace {

HA_INLINE Bits mix(Bits h) {
  h = (h ^ (h >> 16)) * 0x7FEB352D;
  h = (h ^ (h >> 15)) * 0x846CA68B;
  return h ^ (h >> 16);
}

}  // namespace

// A value is kept where the upper 31 bits of its hash are at least `threshold`.
HA_EXPORT int ha_dropout(const void* x, const void* residual, void* y, const i64* seed, i64 count, i64 threshold,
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
      const Vec kept = splat(scale);
      Bits lanes;
      for (i64 i = 0; i < kLanes; ++i) lanes[i] = i;
      each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
        const Bits hash = mix(mix((lanes + uint32_t(i)) ^ low_key) + high_key);
        const Vec v = load(xs + i, n) * ((Ints)(hash >> 1) >= least ? kept : Vec{});
        store(ys + i, added ? v + load(added + i, n) : v, n);
      });
    });
  });
}

}  // namespace ha
