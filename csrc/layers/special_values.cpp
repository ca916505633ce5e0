// Counts the zeros and the all-zero rows of a float32 matrix, and looks for huge values and for full
// mantissas. These decide whether Winograd's transform may be applied to it.
#include <atomic>

#include "core/common.h"

namespace ha {

// `counts` is `SpecialValues` in hyperacc/ops/layers/conv/winograd.py. Counts beyond 2^24 in one row are
// approximate.
HA_KERNEL(ha_count_special_values, const float* values, i64 rows, i64 width, i64* counts) {
  std::atomic<i64> zeros{0}, zero_rows{0}, has_huge{0}, has_full_mantissa{0};
  const Status status = parallel_for(rows, row_grain(width), [&](i64 begin, i64 end) {
    i64 own_zeros = 0, own_zero_rows = 0;
    Bits largest{}, low_bits{};
    for (i64 row = begin; row < end; ++row) {
      Vec nonzero{};
      each_vector(row * width, (row + 1) * width, [&](i64 i, i64 n) HA_LAMBDA {
        const Bits magnitude = (Bits)load(values + i, n) & 0x7FFFFFFF;
        nonzero += magnitude != 0 ? broadcast(1) : Vec{};
        largest = largest > magnitude ? largest : magnitude;
        low_bits |= magnitude;
      });
      const i64 count = sum(nonzero);
      own_zeros += width - count;
      own_zero_rows += count == 0;
    }
    zeros += own_zeros;
    zero_rows += own_zero_rows;
    constexpr uint32_t kTooLarge = 0x70000000;  // 2^97, beyond which lie infinity and NaN too
    for (i64 lane = 0; lane < kLanes; ++lane) {
      has_huge |= largest[lane] >= kTooLarge;
      has_full_mantissa |= (low_bits[lane] & 0xFF) != 0;
    }
  });
  counts[0] = zeros;
  counts[1] = zero_rows;
  counts[2] = has_huge;
  counts[3] = has_full_mantissa;
  return status;
}

}  // namespace ha
