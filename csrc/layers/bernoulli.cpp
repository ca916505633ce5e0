// The masks of torch's CPU dropout, a vector at a time. torch takes two words from its mt19937 for each
// value, reads their lower 53 bits as a fraction, and keeps the value if that is below the keep rate.
#include "core/common.h"

namespace ha {
namespace {

constexpr i64 kWords = 624, kShift = 397;
// Values in one round, whose words stay in L1.
constexpr i64 kRound = 8 * kWords / 2;

// The generator's state, as torch saves it. `left` is one more than the words that remain.
struct Mt19937 {
  int32_t left, seeded;
  uint64_t next, words[kWords];
};

// The mt19937 recurrence: appends `count` words to the kWords that are given.
HA_INLINE void twist(uint32_t* words, i64 count) {
  for (i64 i = 0; i < count; ++i) {
    const uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7FFFFFFF);
    words[i + kWords] = words[i + kShift] ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DF);
  }
}

HA_INLINE uint32_t temper(uint32_t y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9D2C5680;
  y ^= y << 15 & 0xEFC60000;
  return y ^ y >> 18;
}

template <class T>
void draw(Mt19937& state, T* result, i64 count, uint64_t limit, T kept) {
  uint32_t words[kWords + 2 * kRound];
  std::copy_n(state.words, kWords, words);
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  i64 used = kWords + 1 - state.left;
  for (i64 done = 0; done < count; done += kRound) {
    const i64 size = std::min(count - done, kRound);
    // torch renews its words a whole block at a time, and only when it needs another.
    const i64 added = (used + 2 * size - 1) / kWords * kWords;
    twist(words, added);
    const uint32_t* pairs = words + used;
    for (i64 i = 0; i < size; ++i) {
      const uint32_t high = temper(pairs[2 * i]) & 0x1FFFFF, low = temper(pairs[2 * i + 1]);
      // (high, low) < (high_limit, low_limit), in 32-bit lanes.
      result[done + i] = high < high_limit + (low < low_limit) ? kept : 0;
    }
    std::memmove(words, words + added, kWords * sizeof *words);
    used += 2 * size - added;
  }
  std::copy_n(words, kWords, state.words);
  state.next = used;
  state.left = kWords + 1 - used;
}

}  // namespace

// Writes `*kept`, of `bytes` bytes, where a draw is below `limit`, and zero elsewhere.
HA_KERNEL(ha_bernoulli, Mt19937* state, void* to, const void* kept, i64 bytes, i64 count, i64 limit) {
  if (state->left < 1 || state->left > kWords) return kUnsupported;
  if (bytes == 4) draw(*state, static_cast<uint32_t*>(to), count, limit, *static_cast<const uint32_t*>(kept));
  else if (bytes == 2)
    draw(*state, static_cast<uint16_t*>(to), count, limit, *static_cast<const uint16_t*>(kept));
  else return kBadDtype;
  return kOk;
}

}  // namespace ha
