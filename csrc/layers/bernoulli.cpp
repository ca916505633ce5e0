// The masks of torch's CPU dropout, a vector at a time. torch draws a fraction for each value, and keeps the
// value if that is below the keep rate.
#include "core/mt19937.h"

namespace ha {
namespace {

template <class T>
void draw(Mt19937& state, T* result, i64 count, uint64_t limit, T kept) {
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  draw_pairs(state, count, [&](i64 first, i64 size, const uint32_t* pairs) HA_LAMBDA {
    for (i64 i = 0; i < size; ++i) {
      const uint32_t high = temper(pairs[2 * i]) & kHighBits, low = temper(pairs[2 * i + 1]);
      // (high, low) < (high_limit, low_limit), in 32-bit lanes.
      result[first + i] = high < high_limit + (low < low_limit) ? kept : 0;
    }
  });
}

}  // namespace

// Writes `*kept`, of `bytes` bytes, where a draw is below `limit`, and zero elsewhere.
HA_KERNEL(ha_bernoulli, Mt19937* state, void* to, const void* kept, i64 bytes, i64 count, i64 limit) {
  if (!state->is_valid()) return kUnsupported;
  if (bytes == 4) draw(*state, static_cast<uint32_t*>(to), count, limit, *static_cast<const uint32_t*>(kept));
  else if (bytes == 2)
    draw(*state, static_cast<uint16_t*>(to), count, limit, *static_cast<const uint16_t*>(kept));
  else return kBadDtype;
  return kOk;
}

}  // namespace ha
