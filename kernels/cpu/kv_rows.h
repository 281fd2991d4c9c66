// The rows of a KV cache: one token's key or value in one head. mxq_cache_format describes their bytes, and
// mxquant/hf/fusing/cache_formats.py is the same in torch.
//
// Each class of rows has `bytes`, the length of a row; read(row, i), which gives kLanes values from value i on; and
// write(row, x), which encodes `size` floats.
#pragma once

#include "memory.h"

// The largest magnitude of `count` values, as bits in every lane.
MXQ_INLINE I32 largest_magnitude(const float* x, int64_t count) {
  I32 amax = {};
  for (int64_t i = 0; i < count; i += kLanes) amax = greater(amax, magnitude_bits(load_floats(x + i, count - i)));
  return I32(across_lanes(F32(amax), [](F32 a, F32 b) MXQ_LAMBDA { return F32(greater(I32(a), I32(b))); }));
}

// The value of each scale byte. A load from here is quicker than decoding the byte.
struct ScaleTables {
  constexpr ScaleTables() : e8m0(), e4m3() {
    for (int i = 0; i < 255; ++i) e8m0[i] = i ? 2 * e8m0[i - 1] : 0x1p-127f;
    for (int i = 0; i < 127; ++i) e4m3[i] = i < 16 ? i * 0x1p-9f : 2 * e4m3[i - 8];
    e8m0[255] = e4m3[127] = __builtin_nanf("");
  }

  float e8m0[256], e4m3[256];
};

constexpr ScaleTables kScaleTables;

template <class T>
struct DenseRows {
  explicit DenseRows(int64_t size) : size(size), bytes(size * sizeof(T)) {}

  // Only for whole vectors of the row.
  MXQ_INLINE F32 read(const uint8_t* row, uint64_t i) const { return load_floats(reinterpret_cast<const T*>(row) + i); }

  void write(uint8_t* row, const float* x) const {
    for (int64_t i = 0; i < size; i += kLanes)
      store_floats(reinterpret_cast<T*>(row) + i, load_floats(x + i, size - i), size - i);
  }

  const int64_t size, bytes;
};

struct Int16Rows {
  explicit Int16Rows(int64_t size) : size(size), code_bytes(2 * round_up(size, 16)), bytes(code_bytes + 4) {}

  MXQ_INLINE F32 read(const uint8_t* row, uint64_t i) const {
    return to_float(widen(reinterpret_cast<const int16_t*>(row) + i)) * load<float>(row + code_bytes);
  }

  void write(uint8_t* row, const float* x) const {
    typedef int16_t Codes __attribute__((vector_size(2 * kLanes)));
    const I32 amax = largest_magnitude(x, size);
    const F32 scale = amax < kInfBits ? greater(F32(amax), splat<F32>(0x1p-100f)) / 32767.f : F32(splat<I32>(kNanBits));
    for (int64_t i = 0; 2 * i < code_bytes; i += kLanes)
      store(row + 2 * i,
            __builtin_convertvector(to_integer(load_floats(x + lesser(i, size), size - i) / scale), Codes));
    store(row + code_bytes, scale[0]);
  }

  const int64_t size, code_bytes, bytes;
};

constexpr int word_of_nibble(int i, int) { return i / 8; }

// MXINT8, MXFP8 and NVFP4.
template <int kElement>
struct BlockRows {
  static constexpr bool kNvfp4 = kElement == kE2M1;
  static constexpr int kBlock = kNvfp4 ? 16 : 32;

  explicit BlockRows(int64_t size)
      : size(size),
        code_bytes(round_up(size, 16) / (kNvfp4 ? 2 : 1)),
        bytes(code_bytes + ceil_div(size, kBlock) + (kNvfp4 ? 4 : 0)) {}

  MXQ_INLINE F32 read(const uint8_t* row, uint64_t i) const {
    const uint8_t scale = row[code_bytes + i / kBlock];
    if constexpr (kNvfp4) {
      typedef uint64_t Words __attribute__((vector_size(kBytes)));
      static constexpr float kValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
      uint64_t nibbles = 0;
      memcpy(&nibbles, row + i / 2, kLanes / 2);
      const I32 words = I32(splat<Words>(nibbles));
      const I32 codes = shuffle<word_of_nibble>(words, words) >> ((lane_index() & 7) * 4) & 15;
      return lookup(kValues, codes) * (kScaleTables.e4m3[scale] * load<float>(row + bytes - 4));
    } else if constexpr (kElement == kInt8) {
      return to_float(widen(reinterpret_cast<const int8_t*>(row) + i)) * (kScaleTables.e8m0[scale] * (1.f / 64));
    } else {
      constexpr Element kWithoutNan = {4, 3, 7, 0x7F};  // A block that is not finite says so in its scale.
      return decode(widen(row + i), kWithoutNan) * kScaleTables.e8m0[scale];
    }
  }

  void write(uint8_t* row, const float* x) const {
    constexpr Element e = element(kElement);
    constexpr ScaleRule kRule = scale_rule({kElement, kBlock, MXQ_SCALE_E8M0, MXQ_FLOOR, 0, 0, 0, 0, 0, 0, 0});
    float row_scale = 1;
    if constexpr (kNvfp4) store(row + bytes - 4, row_scale = tensor_scale_for(F32(largest_magnitude(x, size))[0], e));
    for (int64_t first = 0; first < size; first += kBlock) {
      const I32 amax = largest_magnitude(x + first, lesser<int64_t>(kBlock, size - first));
      const BlockScale<I32> scale = kNvfp4 ? e4m3_scale(amax, row_scale, false, e) : e8m0_scale(amax, I32{}, kRule);
      row[code_bytes + first / kBlock] = scale.byte[0];
      for (int64_t i = first; i < lesser(first + kBlock, round_up(size, 16)); i += kLanes) {
        const F32 scaled = amax < kInfBits ? load_floats(x + lesser(i, size), size - i) * scale.multiplier : F32{};
        const I32 codes = with_sign(encode_nearest(F32(magnitude_bits(scaled)), e), scaled, e);
        typedef uint8_t Codes __attribute__((vector_size(kLanes)));
        if constexpr (!kNvfp4) store(row + i, __builtin_convertvector(codes, Codes));
        for (int j = 0; kNvfp4 && j < kLanes; j += 2) row[(i + j) / 2] = codes[j] | codes[j + 1] << 4;
      }
    }
  }

  const int64_t size, code_bytes, bytes;
};

// Calls body(rows) with the class for an mxq_cache_format.
template <class Body>
MXQ_INLINE void with_rows(int32_t format, int64_t size, Body body) {
  if (format == MXQ_CACHE_INT16) return body(Int16Rows(size));
  if (format == MXQ_CACHE_MXINT8) return body(BlockRows<kInt8>(size));
  if (format == MXQ_CACHE_MXFP8) return body(BlockRows<kE4M3>(size));
  if (format == MXQ_CACHE_NVFP4) return body(BlockRows<kE2M1>(size));
  with_dtype(format, [&](auto zero) MXQ_LAMBDA { body(DenseRows<decltype(zero)>(size)); });
}

// Whether read() can give every value of a row.
MXQ_INLINE bool has_whole_vectors(int32_t format, int64_t size) {
  return format >= MXQ_CACHE_INT16 || size % kLanes == 0;
}

// `count` rows as floats, zero-padded to whole vectors. `copy` is used unless the cache has them so.
const float* rows_as_floats(int32_t format, int64_t size, const uint8_t* from, int64_t count, float* copy) {
  const int64_t padded = round_up(size, kLanes);
  if (!has_whole_vectors(format, size)) {
    for (int64_t row = 0; row < count; ++row) stage({from, format}, row * size, size, copy + row * padded, padded);
    return copy;
  }
  if (format == MXQ_FLOAT32) return reinterpret_cast<const float*>(from);
  with_rows(format, size, [&](const auto rows) {
    for (float* to = copy; to < copy + count * padded; to += padded, from += rows.bytes) {
      for (int64_t i = 0; i < padded; i += kLanes) store(to + i, rows.read(from, i));
    }
  });
  return copy;
}
