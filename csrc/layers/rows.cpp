// Sums and compares chosen rows of a tensor, without copying them out first.
#include <atomic>

#include "core/common.h"

namespace ha {
namespace {

// Filled by `_described` in hyperacc/passes/model/skipping/rows.py.
// A tensor [outer, inner, parts, width] whose last stride is 1. Its first two axes number its rows.
struct RowArray {
  void* data;
  i64 outer, inner, parts, width, outer_stride, inner_stride, part_stride;

  i64 rows() const { return outer * inner; }
  i64 grain() const { return row_grain(parts * width); }

  template <class T>
  T* at(i64 row, i64 part) const {
    return static_cast<T*>(data) + row / inner * outer_stride + row % inner * inner_stride +
           part * part_stride;
  }

  bool has(const i64* numbers, i64 count) const {
    return std::all_of(numbers, numbers + count, [&](i64 row) { return row >= 0 && row < rows(); });
  }
};

}  // namespace

// Row r of `result` becomes the sum of the rows `sources[i]` of x for which `targets[i]` is r, or zero if
// there is none. The targets are in order. Each sum is taken in float32.
HA_KERNEL(ha_sum_rows, const RowArray* x, const RowArray* result, const i64* sources, const i64* targets,
          i64 count, i64 dtype) {
  const bool are_valid = x->has(sources, count) && result->has(targets, count);
  if (!are_valid || !std::is_sorted(targets, targets + count)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(result->rows(), x->grain(), [&](i64 begin, i64 end) {
      // Enough float32 values to stay in L1 while a row's sources are added to them.
      constexpr i64 kPiece = 1024;
      float total[kPiece];
      i64 last = std::lower_bound(targets, targets + count, begin) - targets;
      for (i64 row = begin; row < end; ++row) {
        const i64 first = last;
        while (last < count && targets[last] == row) ++last;
        for (i64 part = 0; part < x->parts; ++part) {
          T* to = result->at<T>(row, part);
          if (last == first + 1) {
            std::memcpy(to, x->at<T>(sources[first], part), x->width * sizeof(T));
            continue;
          }
          for (i64 start = 0; start < x->width; start += kPiece) {
            const i64 size = std::min(kPiece, x->width - start);
            each_vector(0, size, [&](i64 i, i64) HA_LAMBDA { store(total + i, Vec{}); });
            for (i64 source = first; source < last; ++source) {
              const T* from = x->at<T>(sources[source], part) + start;
              each_vector(0, size, [&](i64 i, i64 n) HA_LAMBDA {
                store(total + i, load(total + i) + load(from + i, n));
              });
            }
            each_vector(0, size, [&](i64 i, i64 n) HA_LAMBDA { store(to + start + i, load(total + i), n); });
          }
        }
      }
    });
  });
}

// Sets `*result` to whether each row `rows[i]` has the same bits as `others[i]`.
HA_KERNEL(ha_rows_are_equal, const RowArray* x, const i64* rows, const i64* others, i64 count, bool* result,
          i64 dtype) {
  if (!x->has(rows, count) || !x->has(others, count)) return kBadIndex;
  std::atomic<bool> are_equal{true};
  const Status status = with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(count, x->grain(), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end && are_equal; ++i)
        for (i64 part = 0; part < x->parts; ++part)
          if (std::memcmp(x->at<T>(rows[i], part), x->at<T>(others[i], part), x->width * sizeof(T)))
            are_equal = false;
    });
  });
  *result = are_equal;
  return status;
}

// Sets `*result` to whether these rows hold only zeros, of either sign.
HA_KERNEL(ha_rows_are_zero, const RowArray* x, const i64* rows, i64 count, bool* result, i64 dtype) {
  if (!x->has(rows, count)) return kBadIndex;
  std::atomic<bool> are_zero{true};
  const Status status = with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(count, x->grain(), [&](i64 begin, i64 end) {
      Bits found{};
      for (i64 row = begin; row < end; ++row)
        for (i64 part = 0; part < x->parts; ++part) {
          const T* values = x->at<T>(rows[row], part);
          each_vector(0, x->width, [&](i64 i, i64 n) HA_LAMBDA { found |= (Bits)load(values + i, n); });
        }
      for (i64 lane = 0; lane < kLanes; ++lane)
        if (found[lane] << 1) are_zero = false;
    });
  });
  *result = are_zero;
  return status;
}

}  // namespace ha
