// Shuffles, reductions and compile-time loops that the compiler builds well enough for any vector width.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#define MXQ_LAMBDA
#else
#define MXQ_LAMBDA __attribute__((always_inline))
#endif

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  MXQ_INLINE constexpr operator int() const { return kValue; }
};

template <class Body, int... kIndex>
MXQ_INLINE void unroll(Body body, std::integer_sequence<int, kIndex...>) {
  (body(Constant<kIndex>{}), ...);
}

// Calls body(Constant<0>) to body(Constant<kCount - 1>), so that arrays of vectors stay in registers.
template <int kCount, class Body>
MXQ_INLINE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}

// Calls body(Constant<value>), for a value below kCount.
template <int kCount, class Body>
MXQ_INLINE void with_constant(int value, Body body) {
  unroll<kCount>([&](auto i) MXQ_LAMBDA {
    if (value == i) body(i);
  });
}

template <int (*kSource)(int, int), int kArgument, class V, int... kLane>
MXQ_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, kSource(kLane, kArgument)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource(kLane, kArgument)...});
#endif
}

// Lane i of the result is lane kSource(i, kArgument) of a followed by b.
template <int (*kSource)(int, int), int kArgument = 0, class V>
MXQ_INLINE V shuffle(V a, V b) {
  return shuffle<kSource, kArgument>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <class V, int (*kValue)(int, int), int kArgument, int... kLane>
MXQ_INLINE V from_lanes(std::integer_sequence<int, kLane...>) {
  return V{Constant<kValue(kLane, kArgument)>::value...};
}

// The constant whose lane i is kValue(i, kArgument).
template <class V, int (*kValue)(int, int), int kArgument>
MXQ_INLINE V from_lanes() {
  return from_lanes<V, kValue, kArgument>(std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>{});
}

constexpr int every_other(int i, int first) { return 2 * i + first; }
constexpr int every_other_16_bytes(int i, int first) { return i / 4 * 8 + first * 4 + i % 4; }
// Within each 16 bytes: a's two even lanes and then b's, or with `odd` the odd ones.
constexpr int alternate(int i, int odd) { return i % 4 / 2 * kLanes + i / 4 * 4 + i % 2 * 2 + odd; }
constexpr int modulo(int i, int period) { return i % period; }
constexpr int partner(int i, int distance) { return i ^ distance; }
constexpr int lower_corner(int i, int distance) { return i & distance ? kLanes + i - distance : i; }
constexpr int upper_corner(int i, int distance) { return i & distance ? kLanes + i : i + distance; }

MXQ_INLINE I32 lane_index() {
  constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kIndex);
}

// Transposes the square of kCount vectors that lie kStride apart from v[0] on. kSource picks the even or the odd
// entries of two vectors, and so says what an entry is.
template <int (*kSource)(int, int), int kCount, int kStride, int kDone = 1, class V>
MXQ_INLINE void transpose_square(V* v) {
  if constexpr (kDone < kCount) {
    V moved[kCount];
    unroll<kCount>([&](auto i) MXQ_LAMBDA {
      constexpr int kPair = i % (kCount / 2) * 2 * kStride;
      moved[i] = V(shuffle<kSource, i / (kCount / 2)>(F32(v[kPair]), F32(v[kPair + kStride])));
    });
    unroll<kCount>([&](auto i) MXQ_LAMBDA { v[i * kStride] = moved[i]; });
    transpose_square<kSource, kCount, kStride, 2 * kDone>(v);
  }
}

// Transposes kLanes vectors of 32-bit lanes: first as a square of 16-byte entries, and then within those.
template <class V>
MXQ_INLINE void transpose(V (&v)[kLanes]) {
  unroll<4>([&](auto i) MXQ_LAMBDA { transpose_square<every_other_16_bytes, kLanes / 4, 4>(v + i); });
  unroll<kLanes / 4>([&](auto i) MXQ_LAMBDA { transpose_square<alternate, 4, 1>(v + 4 * i); });
}

// Lane i of the result combines all lanes of v[i]. A transposition that halves its work at each step.
template <int kDistance = kLanes / 2, class V, class Combine>
MXQ_INLINE V reduce_each(V (&v)[kLanes], Combine combine) {
  unroll<kDistance>([&](auto i) MXQ_LAMBDA {
    const V a = v[i], b = v[i + kDistance];
    v[i] = combine(shuffle<lower_corner, kDistance>(a, b), shuffle<upper_corner, kDistance>(a, b));
  });
  if constexpr (kDistance > 1) return reduce_each<kDistance / 2>(v, combine);
  return v[0];
}

MXQ_INLINE F32 sum_each(F32 (&v)[kLanes]) {
  return reduce_each(v, [](F32 a, F32 b) MXQ_LAMBDA { return a + b; });
}

// Combines all lanes of v, into each of them.
template <int kPeriod = 1, class Combine>
MXQ_INLINE F32 across_lanes(F32 v, Combine combine) {
  if constexpr (kPeriod < kLanes)
    return across_lanes<2 * kPeriod>(combine(v, shuffle<partner, kPeriod>(v, v)), combine);
  return v;
}

MXQ_INLINE float sum_lanes(F32 v) {
  return across_lanes(v, [](F32 a, F32 b) MXQ_LAMBDA { return a + b; })[0];
}

template <class V>
MXQ_INLINE bool any(V mask) {
  uint64_t words[kBytes / 8], found = 0;
  store(words, mask);
  for (uint64_t word : words) found |= word;
  return found;
}

// A table for lookup(), from its first 16 bytes.
MXQ_INLINE U8 byte_table(const int8_t (&entries)[kBytes]) { return shuffle<modulo, 16>(load<U8>(entries), U8{}); }

MXQ_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// Rounds to nearest. Adding 1.5 * 2^23 leaves the integer in the low bits of the mantissa.
MXQ_INLINE I32 to_integer(F32 x) { return I32(U32(x + 0x1.8p23f) - as_uint(0x1.8p23f)); }
