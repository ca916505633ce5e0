// Counts the values of a float32 matrix that decide whether Winograd's transform may be applied to it.
#include <atomic>

#include "core/common.h"

namespace ha {

// Mirrors `Census` in hyperacc/ops/layers/conv/winograd.py. Counts beyond 2^24 in one row are approximate.
HA_EXPORT int ha_census(const float* values, i64 rows, i64 width, i64* counts) {
  std::atomic<i64> zeros{0}, blank_rows{0}, wild{0}, precise{0};
  const Status status = parallel_for(rows, row_grain(width), [&](i64 begin, i64 end) {
    i64 own_zeros = 0, own_blank_rows = 0;
    Bits largest{}, low_bits{};
    for (i64 row = begin; row < end; ++row) {
      Vec filled{};
      each_vector(row * width, (row + 1) * width, [&](i64 i, i64 n) HA_LAMBDA {
        const Bits magnitude = (Bits)load(values + i, n) & 0x7FFFFFFF;
        filled += magnitude != 0 ? splat(1) : Vec{};
        largest = largest > magnitude ? largest : magnitude;
        low_bits |= magnitude;
      });
      const i64 count = sum(filled);
      own_zeros += width - count, own_blank_rows += count == 0;
    }
    zeros += own_zeros, blank_rows += own_blank_rows;
    constexpr uint32_t kTooLarge = 0x70000000;  // 2^97, beyond which lie infinity and NaN too
    for (i64 lane = 0; lane < kLanes; ++lane) wild |= largest[lane] >= kTooLarge, precise |= (low_bits[lane] & 0xFF) != 0;
  });
  counts[0] = zeros, counts[1] = blank_rows, counts[2] = wild, counts[3] = precise;
  return status;
}

}  // namespace ha
