// Attention for one new token of each row, over a cache of keys and values. The heads that share keys are
// computed together, so the cache is read once.
#include "core/scratch.h"
#include "core/softmax.h"
#include "decoding/sums.h"

namespace ha {
namespace {

// Filled by `attend` in hyperacc/passes/model/generate/kernels.py. Keys and values have the same strides.
struct Decoding {
  i64 rows, heads, group, length, width, row_stride, head_stride, mask_stride;
};

// `q` and `y` are [group, width]. `work` has room for them and for the scores [group, length].
template <class T>
void attend(const T* q, const T* keys, const T* values, const bool* sees, T* y, const Decoding d, float scale,
            float* work) {
  float *queries = work, *scores = work + d.group * d.width;
  each_vector(0, d.group * d.width,
              [&](i64 i, i64 n) HA_LAMBDA { store(queries + i, load(q + i, n) * scale, n); });
  for (i64 first = 0; first < d.length; first += kLanes) {
    const i64 count = std::min(kLanes, d.length - first);
    prefetch(values + first * d.width, count * d.width);
    for (i64 g = 0; g < d.group; ++g) {
      Vec sums[kLanes] = {};
      each_vector(0, d.width, [&](i64 i, i64 n) HA_LAMBDA {
        const Vec query = load(queries + g * d.width + i, n);
#pragma GCC unroll 16
        for (i64 j = 0; j < kLanes; ++j)
          sums[j] += query * load(keys + (first + std::min(j, count - 1)) * d.width + i, n);
      });
      store(scores + g * d.length + first, sums_of(sums), count);
    }
  }
  for (i64 g = 0; g < d.group; ++g) {
    float* row = scores + g * d.length;
    for (i64 j = 0; j < d.length; ++j) row[j] = sees[j] ? row[j] : -INFINITY;
    const float largest = maximum(row, d.length);
    const float total = sum_over(d.length, [&](i64 j, i64 n) HA_LAMBDA {
      const Vec weights = first_lanes(exp(load(row + j, n) - largest), n, 0);
      store(row + j, weights, n);
      return weights;
    });
    each_vector(0, d.width, [&](i64 i, i64 n) HA_LAMBDA {
      Vec parts[4] = {};
      i64 j = 0;
      for (; j + 4 <= d.length; j += 4)
        for (i64 part = 0; part < 4; ++part)
          parts[part] += row[j + part] * load(values + (j + part) * d.width + i, n);
      for (; j < d.length; ++j) parts[0] += row[j] * load(values + j * d.width + i, n);
      // As in torch, a query that sees no key gets zeros.
      const Vec mean = ((parts[0] + parts[1]) + (parts[2] + parts[3])) / total;
      store(y + g * d.width + i, largest == -INFINITY ? Vec{} : mean, n);
    });
  }
}

}  // namespace

// q and y are [rows, heads * group, width], keys and values [rows, heads, length, width], and the mask
// [rows, length].
HA_KERNEL(ha_decoding_attention, const void* q, const void* keys, const void* values, const bool* mask,
          void* y, const Decoding* sizes, double scale, i64 dtype) {
  const Decoding d = *sizes;
  std::atomic<bool> out_of_memory{false};
  const Status status = with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return parallel_for(d.rows * d.heads, row_grain(d.length * d.width), [&](i64 begin, i64 end) {
      const Scratch<float> work(d.group * (d.width + d.length));
      if (!work) out_of_memory = true;
      for (i64 task = begin; work && task < end; ++task) {
        const i64 row = task / d.heads, own = task * d.group * d.width;
        const i64 cached = row * d.row_stride + task % d.heads * d.head_stride;
        attend(static_cast<const T*>(q) + own, static_cast<const T*>(keys) + cached,
               static_cast<const T*>(values) + cached, mask + row * d.mask_stride, static_cast<T*>(y) + own,
               d, scale, work);
      }
    });
  });
  return out_of_memory ? kNoMemory : status;
}

}  // namespace ha
