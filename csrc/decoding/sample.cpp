// torch.multinomial with one sample for each row. torch gives every word the noise q = -log(1 - u), for a
// fraction u, and takes the first word with the largest p / q.
// Since q >= u, a word can only lead if p >= best * u. Few pass that test, and only they need the logarithm.
#include "core/mt19937.h"

namespace ha {
namespace {

constexpr i64 kGroup = 64;

// -1 if a probability is negative or NaN, or none is positive.
i64 sample(Mt19937& state, const float* p, i64 width) {
  float best = 0;
  i64 chosen = -1;
  int is_bad = 0;
  draw_pairs(state, width, [&](i64 first, i64 size, const uint32_t* pairs) HA_LAMBDA {
    // From the fraction's upper 21 bits, and a little smaller, so that rounding loses no word.
    const auto may_lead = [&](i64 i, float bar) HA_LAMBDA {
      return !(p[first + i] < bar * float(int32_t(temper(pairs[2 * i]) & kHighBits)));
    };
    for (i64 begin = 0; begin < size; begin += kGroup) {
      const i64 end = std::min(begin + kGroup, size);
      const float bar = best * (0.999f * 0x1p-21f);
      int any = 0;
      for (i64 i = begin; i < end; ++i) {
        any |= may_lead(i, bar) & (p[first + i] > 0);
        is_bad |= !(p[first + i] >= 0);
      }
      for (i64 i = begin; any && i < end; ++i) {
        if (!may_lead(i, bar)) continue;
        const uint64_t bits = uint64_t(temper(pairs[2 * i]) & kHighBits) << 32 | temper(pairs[2 * i + 1]);
        const float score = p[first + i] / float(-std::log1p(-(bits * 0x1p-53)));
        if (score > best) best = score, chosen = first + i;
      }
    }
  });
  return is_bad ? -1 : chosen;
}

}  // namespace

// `probabilities` is [count, width]. Row r of the whole batch is row places[r] of them, or has ended if that
// is -1. An ended row's noise is drawn too, as in stock. `chosen` gets a word for each row of
// `probabilities`.
HA_KERNEL(ha_sample, Mt19937* state, const float* probabilities, const i64* places, i64* chosen, i64 rows,
          i64 count, i64 width) {
  if (!state->is_valid()) return kUnsupported;
  for (i64 row = 0; row < rows; ++row) {
    const i64 place = places[row];
    if (place >= count) return kBadIndex;
    if (place < 0) draw_pairs(*state, width, [](i64, i64, const uint32_t*) {});
    else if ((chosen[place] = sample(*state, probabilities + place * width, width)) < 0) return kUnsupported;
  }
  return kOk;
}

}  // namespace ha
