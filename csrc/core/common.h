// Shared by every kernel: torch's thread pool, float32 vectors and the 16-bit storage types.
// Python allocates and checks every tensor; kernels get raw pointers and return a Status.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define HA_EXPORT extern "C" __attribute__((visibility("default")))

// Defines a kernel that Python can call:
//   HA_KERNEL(ha_scale, float* x, i64 count, double factor) { ... }
// It also exports `ha_scale_signature()`, from which hyperacc/hardware/native.py learns the argument types.
#define HA_KERNEL(name, ...)                                                                    \
  HA_EXPORT const char* name##_signature() { return Signature<Status(__VA_ARGS__)>::kLetters; } \
  HA_EXPORT Status name(__VA_ARGS__)

#define HA_INLINE inline __attribute__((always_inline))
#define HA_LAMBDA __attribute__((always_inline))

namespace ha {

using i64 = int64_t;

// Mirrored by `_ERRORS` and `DTYPES` in hyperacc/hardware/native.py.
enum Status : int {
  kOk = 0,
  kBadDtype = 1,
  kPoolFailed = 2,
  kBadIndex = 3,  // an index that was read from a tensor is out of bounds
  kNoMemory = 4,
  kUnsupported = 5,  // a size or a setting is beyond the kernel's limits
};
enum Dtype : i64 { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

template <class T>
constexpr char type_letter() {
  static_assert(std::is_pointer_v<T> || std::is_same_v<T, i64> || std::is_same_v<T, double>,
                "a kernel's argument must be a pointer, an i64 or a double");
  if (std::is_pointer_v<T>) return 'p';
  return std::is_same_v<T, i64> ? 'i' : 'f';
}

// A kernel's prototype as a string, with one letter for each argument.
template <class Function>
struct Signature;

template <class... Arguments>
struct Signature<Status(Arguments...)> {
  static constexpr char kLetters[] = {type_letter<Arguments>()..., '\0'};
};

// Threads

using RangeFn = void (*)(i64 begin, i64 end, void* context);
Status run_parallel(i64 count, i64 grain, RangeFn fn, void* context);

// Calls body(begin, end) on disjoint ranges that cover [0, count).
template <class Body>
Status parallel_for(i64 count, i64 grain, Body body) {
  return run_parallel(
      count, grain, [](i64 begin, i64 end, void* context) { (*static_cast<Body*>(context))(begin, end); },
      &body);
}

// Calls body(task) for each task. Threads claim them as they go, so a long one holds up no other.
template <class Body>
Status parallel_tasks(i64 tasks, Body body) {
  std::atomic<i64> next{0};
  return parallel_for(tasks, 1, [&](i64, i64) {
    for (i64 task; (task = next++) < tasks;) body(task);
  });
}

// Below this many elements, waking another thread costs more than it saves.
constexpr i64 kGrain = 16384;
inline i64 row_grain(i64 width) { return std::max<i64>(1, kGrain / std::max<i64>(width, 1)); }

// Vectors

#if defined(__AVX512F__)
constexpr i64 kLanes = 16;
#elif defined(__AVX2__)
constexpr i64 kLanes = 8;
#else
constexpr i64 kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

HA_INLINE Vec broadcast(float value) { return value - Vec{}; }

// Both keep the NaNs of `v`.
#if defined(__AVX512F__)
HA_INLINE Vec clamp_max(float limit, Vec v) { return _mm512_maskz_min_ps(0xFFFF, broadcast(limit), v); }
HA_INLINE Vec clamp_min(float limit, Vec v) { return _mm512_maskz_max_ps(0xFFFF, broadcast(limit), v); }
#elif defined(__AVX2__)
HA_INLINE Vec clamp_max(float limit, Vec v) { return _mm256_min_ps(broadcast(limit), v); }
HA_INLINE Vec clamp_min(float limit, Vec v) { return _mm256_max_ps(broadcast(limit), v); }
#else
HA_INLINE Vec clamp_max(float limit, Vec v) { return limit < v ? broadcast(limit) : v; }
HA_INLINE Vec clamp_min(float limit, Vec v) { return limit > v ? broadcast(limit) : v; }
#endif

HA_INLINE float sum(Vec v) {
  float lanes[kLanes];
  std::memcpy(lanes, &v, sizeof v);
  for (i64 half = kLanes / 2; half > 0; half /= 2)
    for (i64 i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

// Transposes a kLanes x kLanes matrix, whose rows are the vectors.
HA_INLINE void transpose(Vec (&v)[kLanes]) {
#if defined(__AVX512F__)
  // Each round interleaves row i with row i + 8. That rotates the eight bits of a value's (row, column) index
  // by one, so four rounds swap row and column.
  const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Vec t[16];
    for (int i = 0; i < 16; ++i)
      t[i] = _mm512_permutex2var_ps(v[i / 2], (__m512i)(i % 2 ? high : low), v[i / 2 + 8]);
    for (int i = 0; i < 16; ++i) v[i] = t[i];
  }
#elif defined(__AVX2__)
  Vec t[8], u[8];
  for (int i = 0; i < 8; i += 2) {
    t[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    t[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    u[2 * i] = _mm256_shuffle_ps(t[from], t[from + 2], 0x44);
    u[2 * i + 1] = _mm256_shuffle_ps(t[from], t[from + 2], 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x31);
  }
#else
  float values[kLanes][kLanes];
  for (i64 i = 0; i < kLanes; ++i)
    for (i64 j = 0; j < kLanes; ++j) values[j][i] = v[i][j];
  std::memcpy(v, values, sizeof values);
#endif
}

// GCC splits the generic conversions into 128-bit halves, hence the intrinsics.
HA_INLINE Bits widen(Shorts v) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)v);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Bits);
#endif
}

// Every lane must be below 2^16.
HA_INLINE Shorts narrow(Bits v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

// Rounds to bfloat16, leaving the result in the upper half.
HA_INLINE Bits nearest_even(Vec v) { return (Bits)v + 0x7FFF + (((Bits)v >> 16) & 1); }

// The same, but safe for every NaN. Rounding one could carry into the exponent and the sign.
HA_INLINE Bits bfloat16_bits(Vec v) { return v == v ? nearest_even(v) : Bits{} + 0x7FC00000; }

HA_INLINE Vec from_float16(Shorts v) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#else
  const Bits bits = widen(v), magnitude = bits & 0x7FFF;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits value = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : normal | 0x7F800000;
  return (Vec)(value | (bits & 0x8000) << 16);
#endif
}

HA_INLINE Shorts to_float16(Vec v) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits magnitude = (Bits)v & 0x7FFFFFFF;
  // Adding 0.5 shifts a subnormal's bits to the bottom of the mantissa, rounding on the way.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3F000000;
  const Bits normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Bits beyond = magnitude > 0x7F800000 ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  const Bits value = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : beyond;
  return narrow(value | (((Bits)v >> 16) & 0x8000));
#endif
}

// What storing as T and loading again would give.
template <class T>
HA_INLINE Vec round_to(Vec v) {
  if constexpr (std::is_same_v<T, BFloat16>) return (Vec)(bfloat16_bits(v) & 0xFFFF0000);
  else if constexpr (std::is_same_v<T, Float16>) return from_float16(to_float16(v));
  else return v;
}

// A memcpy of part of a vector goes through the stack, so AVX-512 masks instead.
// AddressSanitizer cannot see masked accesses.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define HA_MASKED
#endif

template <class Raw>
HA_INLINE void read_lanes(Raw& raw, const void* from, i64 count) {
#ifdef HA_MASKED
  if (!__builtin_constant_p(count) || (count != 1 && count != kLanes)) {
    if constexpr (std::is_same_v<Raw, Vec>) raw = _mm512_maskz_loadu_ps(_bzhi_u32(0xFFFF, count), from);
    else raw = (Shorts)_mm256_maskz_loadu_epi16(_bzhi_u32(0xFFFF, count), from);
    return;
  }
#endif
  std::memcpy(&raw, from, count * (sizeof raw / kLanes));
}

template <class Raw>
HA_INLINE void write_lanes(void* to, Raw raw, i64 count) {
#ifdef HA_MASKED
  if (!__builtin_constant_p(count) || (count != 1 && count != kLanes)) {
    if constexpr (std::is_same_v<Raw, Vec>) return _mm512_mask_storeu_ps(to, _bzhi_u32(0xFFFF, count), raw);
    else return _mm256_mask_storeu_epi16(to, _bzhi_u32(0xFFFF, count), (__m256i)raw);
  }
#endif
  std::memcpy(to, &raw, count * (sizeof raw / kLanes));
}

// Loads `count` values as float32. The other lanes are zero.
template <class T>
HA_INLINE Vec load(const T* from, i64 count = kLanes) {
  std::conditional_t<sizeof(T) == 4, Vec, Shorts> raw{};
  read_lanes(raw, from, count);
  if constexpr (std::is_same_v<T, BFloat16>) return (Vec)(widen(raw) << 16);
  else if constexpr (std::is_same_v<T, Float16>) return from_float16(raw);
  else return raw;
}

template <class T>
HA_INLINE void store(T* to, Vec v, i64 count = kLanes) {
  std::conditional_t<sizeof(T) == 4, Vec, Shorts> raw;
  if constexpr (std::is_same_v<T, BFloat16>) raw = narrow(bfloat16_bits(v) >> 16);
  else if constexpr (std::is_same_v<T, Float16>) raw = to_float16(v);
  else raw = v;
  write_lanes(to, raw, count);
}

// Calls body(index, count) across [begin, end). After inlining, count is a constant except in the tail.
template <class Body>
HA_INLINE void each_vector(i64 begin, i64 end, Body body) {
  i64 i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, kLanes);
  if (i < end) body(i, end - i);
}

// Sums term(index, count) across [0, size). Four accumulators hide the latency of the additions.
template <class Term>
HA_INLINE float sum_over(i64 size, Term term) {
  Vec a{}, b{}, c{}, d{};
  i64 i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    a += term(i, kLanes);
    b += term(i + kLanes, kLanes);
    c += term(i + 2 * kLanes, kLanes);
    d += term(i + 3 * kLanes, kLanes);
  }
  each_vector(i, size, [&](i64 j, i64 count) HA_LAMBDA { a += term(j, count); });
  return sum((a + b) + (c + d));
}

// e^x to about one ulp. Below -87 it is 0, which also keeps slow subnormals out. Above 88 it saturates.
HA_INLINE Vec exp(Vec x) {
  const Vec clamped = clamp_max(88, x);
  const Vec shifted = clamped * 1.44269504f + (0x1.8p23f + 127);  // the low bits now hold n + 127
  const Vec n = shifted - (0x1.8p23f + 127);
  const Vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  const Vec r2 = r * r;
  const Vec tail = (r * (1.0f / 6) + 0.5f) + r2 * ((r * (1.0f / 120) + 1.0f / 24) + r2 * (1.0f / 720));
  return x < -87.0f ? Vec{} : (r2 * tail + r + 1.0f) * (Vec)((Bits)shifted << 23);
}

// Calls body(in, out, positions) across [begin, end), where `in` and `out` hold one vector for each array.
// `body` is element-wise, so the order of the lanes does not matter. bfloat16 is therefore split into its
// even and odd values, which needs no shuffles.
// Plain `nearest_even` is safe here: a NaN that comes from bfloat16 inputs has zeros in its lower half.
template <class T, size_t kIn, size_t kOut, class Body>
HA_INLINE void map_values(i64 begin, i64 end, const T* const (&from)[kIn], T* const (&to)[kOut], Body body) {
  Bits lanes;
  for (i64 i = 0; i < kLanes; ++i) lanes[i] = i;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      Vec even[kIn], odd[kIn], even_out[kOut], odd_out[kOut];
      for (size_t k = 0; k < kIn; ++k) {
        Bits pairs;
        std::memcpy(&pairs, from[k] + begin, sizeof pairs);
        even[k] = (Vec)(pairs << 16);
        odd[k] = (Vec)(pairs & 0xFFFF0000);
      }
      body(even, even_out, 2 * lanes + uint32_t(begin));
      body(odd, odd_out, 2 * lanes + uint32_t(begin + 1));
      for (size_t k = 0; k < kOut; ++k) {
        const Bits pairs = nearest_even(even_out[k]) >> 16 | (nearest_even(odd_out[k]) & 0xFFFF0000);
        std::memcpy(static_cast<void*>(to[k] + begin), &pairs, sizeof pairs);
      }
    }
  }
  each_vector(begin, end, [&](i64 i, i64 n) HA_LAMBDA {
    Vec in[kIn], out[kOut];
    for (size_t k = 0; k < kIn; ++k) in[k] = load(from[k] + i, n);
    body(in, out, lanes + uint32_t(i));
    for (size_t k = 0; k < kOut; ++k) store(to[k] + i, out[k], n);
  });
}

// Calls body(row, begin, end) in parallel on pieces of the rows, so that threads can share a long row.
template <class Body>
Status parallel_spans(i64 rows, i64 width, Body body) {
  const i64 pieces = (width + kGrain - 1) / kGrain;
  return parallel_for(rows * pieces, row_grain(width), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i)
      body(i / pieces, i % pieces * kGrain, std::min(width, (i % pieces + 1) * kGrain));
  });
}

// Calls body with a value of the storage type that `dtype` names.
template <class Body>
Status with_dtype(i64 dtype, Body body) {
  switch (dtype) {
    case kFloat32: return body(float{});
    case kBFloat16: return body(BFloat16{});
    case kFloat16: return body(Float16{});
    default: return kBadDtype;
  }
}

}  // namespace ha
