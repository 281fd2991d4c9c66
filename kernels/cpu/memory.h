// Dense values between memory and float vectors, scratch space, and loops on threads.
#pragma once

#include "vector.h"

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// Returns body(T{}) for the C++ type of an mxq_dtype.
template <class Body>
MXQ_INLINE auto with_dtype(int32_t dtype, Body body) {
  return dtype == MXQ_FLOAT32 ? body(float{}) : dtype == MXQ_BFLOAT16 ? body(BFloat16{}) : body(Float16{});
}

template <class T>
constexpr int32_t kDtype = MXQ_FLOAT32;
template <>
constexpr int32_t kDtype<BFloat16> = MXQ_BFLOAT16;
template <>
constexpr int32_t kDtype<Float16> = MXQ_FLOAT16;

MXQ_INLINE F32 load_floats(const float* from) { return load<F32>(from); }
MXQ_INLINE F32 load_floats(const BFloat16* from) { return F32(U32(widen(&from->bits)) << 16); }
MXQ_INLINE F32 load_floats(const Float16* from) { return load_half(&from->bits); }

constexpr int upper_halves(int i, int) { return (2 * i + 1) % (2 * kLanes); }

// For values that the dtype holds exactly.
template <class T>
MXQ_INLINE void store_exact(T* to, F32 x) {
  if constexpr (kDtype<T> == MXQ_FLOAT32) store(to, x);
  if constexpr (kDtype<T> == MXQ_FLOAT16) store_half(&to->bits, x);
  if constexpr (kDtype<T> == MXQ_BFLOAT16) {
    const U16 halves = shuffle<upper_halves>(U16(x), U16(x));
    memcpy(to, &halves, kBytes / 2);
  }
}

// Rounds to nearest, ties to even.
template <class T>
MXQ_INLINE void store_floats(T* to, F32 x) {
  if constexpr (kDtype<T> == MXQ_BFLOAT16) {
    x = x == x ? F32(U32(x) + 0x7FFF + ((U32(x) >> 16) & 1)) : F32(splat<I32>(kNanBits));
  }
  store_exact(to, x);
}

// These touch only the first `count` values, if that is fewer than kLanes. Missing lanes read as zero.
template <class T>
MXQ_INLINE F32 load_floats(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_floats(from);
  T part[kLanes] = {};
  if (count > 0) memcpy(part, from, count * sizeof(T));
  return load_floats(part);
}

template <class T>
MXQ_INLINE void store_floats(T* to, F32 x, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store_floats(to, x);
  T part[kLanes];
  store_floats(part, x);
  if (count > 0) memcpy(to, part, count * sizeof(T));
}

// Loads a V, with zeros in place of the bytes from `end` on.
template <class V>
MXQ_INLINE V load_before(const uint8_t* from, const uint8_t* end) {
  if (__builtin_expect(end - from >= int64_t(sizeof(V)), 1)) return load<V>(from);
  uint8_t part[sizeof(V)] = {};
  if (from < end) memcpy(part, from, end - from);
  return load<V>(part);
}

// Writes `padded` floats, a multiple of kLanes: the first `count` values, then zeros.
template <class T>
MXQ_INLINE void stage(const T* from, int64_t count, float* to, int64_t padded) {
  for (int64_t i = 0; i < padded; i += kLanes) store(to + i, load_floats(from + lesser(i, count), count - i));
}

// `stage` for values of any dtype, from index `first`.
void stage(const mxq_values& from, int64_t first, int64_t count, float* to, int64_t padded) {
  with_dtype(from.dtype,
             [&](auto zero) { stage(static_cast<const decltype(zero)*>(from.data) + first, count, to, padded); });
}

MXQ_INLINE int64_t size_of(int32_t dtype) { return dtype == MXQ_FLOAT32 ? 4 : 2; }
MXQ_INLINE int64_t round_up(int64_t count, int64_t multiple) { return ceil_div(count, multiple) * multiple; }

constexpr int kToL1 = 3, kToL2 = 1;

// The address may lie outside any object.
template <int kLocality = kToL1>
MXQ_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + bytes), 0, kLocality);
}

MXQ_INLINE void prefetch_all(const void* base, int64_t bytes) {
  for (int64_t i = -int64_t(uintptr_t(base) % 64); i < bytes; i += 64) prefetch(base, i);
}

// Starts taking a cache line from the cores that have read it.
MXQ_INLINE void prefetch_for_writing(void* address) {
#ifdef __AVX2__
  asm("prefetchw (%0)" : : "r"(address));  // Haswell ignores it, so the compiler would leave it out.
#else
  __builtin_prefetch(address, 1);
#endif
}

// For a vector that is used twice. On x86 the compiler would otherwise load it for each use.
template <class V>
MXQ_INLINE V load_once(const void* from) {
  V v = load<V>(from);
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

// Hides where a number or a pointer came from, so that the compiler keeps it in one register and derives nothing from
// it.
template <class T>
MXQ_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Makes the compiler load from `object` where it is used, instead of keeping copies in registers that it lacks.
template <class T>
MXQ_INLINE T& fresh(T& object) {
  return *opaque(&object);
}

// Uninitialised memory on a cache line, or null. Small amounts lie inside the object, since a token's many small
// products would otherwise spend much of their time in malloc. The address sanitizer gets exact allocations.
template <class T>
class Scratch {
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kInline = 1;
#else
  static constexpr size_t kInline = 4096;
#endif

 public:
  explicit Scratch(int64_t count)
      : block_(count * sizeof(T) + 63 <= kInline ? inline_ : malloc(count * sizeof(T) + 63)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (block_ != inline_) free(block_);
  }
  operator T*() const { return reinterpret_cast<T*>((uintptr_t(block_) + 63) & ~uintptr_t(63)); }

 private:
  void* block_;
  mutable uint8_t inline_[kInline];
};

constexpr int64_t kWorthAThread = 1 << 15;

// Runs body(begin, end), which returns a status, over [0, count). `cost` is about how many values one index touches:
// a thread is woken only for enough of them.
template <class Body>
int32_t parallel(const mxq_context& context, int64_t count, int64_t cost, Body body) {
  const auto task = [](int64_t begin, int64_t end, const void* state) -> int32_t {
    return (*static_cast<const Body*>(state))(begin, end);
  };
  return run_tasks(context, count, ceil_div(kWorthAThread, greater<int64_t>(cost, 1)), task, &body);
}

// `parallel` for a body(index) that cannot fail.
template <class Body>
int32_t for_each(const mxq_context& context, int64_t count, int64_t cost, Body body) {
  return parallel(context, count, cost, [body](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
    return MXQ_OK;
  });
}

// run_team for a program() that returns a status.
template <class Program>
int32_t as_team(const mxq_context& context, Program program) {
  return run_team(
      context, [](const void* state) -> int32_t { return (*static_cast<const Program*>(state))(); }, &program);
}
