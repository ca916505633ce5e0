// torch's CPU generator, many words at a time. For a fraction in [0, 1), torch takes two words and reads
// their lower 53 bits: 21 of the first, and all of the second.
#pragma once

#include "core/common.h"

namespace ha {

constexpr i64 kWords = 624;
constexpr uint32_t kHighBits = 0x1FFFFF;

// The generator's state, as torch saves it. `left` is one more than the words that remain.
struct Mt19937 {
  int32_t left, seeded;
  uint64_t next, words[kWords];

  bool is_valid() const { return 1 <= left && left <= kWords; }
};

// The mt19937 recurrence: appends `count` words to the kWords that are given.
HA_INLINE void twist(uint32_t* words, i64 count) {
  constexpr i64 kShift = 397;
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

// Draws `count` fractions, and calls use(first, size, pairs) for each round of them. The words of fraction
// `first + i` are pairs[2 * i] and pairs[2 * i + 1], before tempering.
template <class Use>
HA_INLINE void draw_pairs(Mt19937& state, i64 count, Use use) {
  constexpr i64 kRound = 8 * kWords / 2;  // their words stay in L1
  uint32_t words[kWords + 2 * kRound];
  std::copy_n(state.words, kWords, words);
  i64 used = kWords + 1 - state.left;
  for (i64 done = 0; done < count; done += kRound) {
    const i64 size = std::min(count - done, kRound);
    // torch renews its words a whole block at a time, and only when it needs another.
    const i64 added = (used + 2 * size - 1) / kWords * kWords;
    twist(words, added);
    use(done, size, static_cast<const uint32_t*>(words + used));
    std::memmove(words, words + added, kWords * sizeof *words);
    used += 2 * size - added;
  }
  std::copy_n(words, kWords, state.words);
  state.next = used;
  state.left = kWords + 1 - used;
}

}  // namespace ha
