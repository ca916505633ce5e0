// Working memory, and hints for the cache.
#pragma once

#include <cstdlib>

#include "core/common.h"

namespace ha {

// A zeroed buffer, aligned to a cache line. It converts to a null pointer if the allocation failed.
template <class T>
class Scratch {
 public:
  explicit Scratch(i64 count) {
    const size_t bytes = (count * sizeof(T) / 64 + 1) * 64;
    if ((data = static_cast<T*>(std::aligned_alloc(64, bytes))))
      std::memset(static_cast<void*>(data), 0, bytes);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data); }
  operator T*() const { return data; }

 private:
  T* data;
};

template <class T>
HA_INLINE void prefetch(const T* first, i64 count) {
  for (i64 i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

}  // namespace ha
