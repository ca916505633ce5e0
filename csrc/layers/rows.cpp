// Finds the rows of a matrix that are not all zeros.
#include "core/common.h"

namespace ha {
namespace {

// NaN counts as a value. Most rows that have one show it in their first vector.
template <class T>
HA_INLINE bool has_value(const T* row, i64 width) {
  if (load(row, 1)[0] != 0) return true;
  Bits seen{};
  each_vector(0, width, [&](i64 i, i64 n) HA_LAMBDA { seen |= (Bits)load(row + i, n); });
  for (i64 lane = 0; lane < kLanes; ++lane)
    if (seen[lane] << 1) return true;  // without the sign, since -0 is zero too
  return false;
}

}  // namespace

// The rows are `stride` values apart.
HA_KERNEL(ha_nonzero_rows, const void* x, i64 rows, i64 width, i64 stride, bool* is_nonzero, i64 dtype) {
  return with_dtype(dtype, [&](auto type) {
    const auto* values = static_cast<const decltype(type)*>(x);
    return parallel_for(rows, std::max<i64>(1, 32768 / width), [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) is_nonzero[row] = has_value(values + row * stride, width);
    });
  });
}

}  // namespace ha
