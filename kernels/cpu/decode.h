// Decoding a run of blocks: scales to factors, then codes to values.
#pragma once

#include "blocks.h"

constexpr int interleave(int i, int) { return i / 2 + i % 2 * kBytes; }
constexpr int spread_three_bytes(int i, int) { return i / 4 * 3 + (i % 4 < 3 ? i % 4 : 0); }

// A vector of codes from a little-endian stream of kBits each.
template <int kBits>
MXQ_INLINE U8 load_codes(const uint8_t* from, const uint8_t* end) {
  const U8 stream = load_before<U8>(from, end);
  if constexpr (kBits == 4) {
    const U16 doubled = U16(shuffle<interleave>(stream, U8{}));
    return U8((doubled | (doubled << 4)) & 0x0F0F);
  }
  if constexpr (kBits == 6) {
    const U32 words = U32(shuffle<spread_three_bytes>(stream, stream));
    const U16 pairs = U16((words & 0xFFF) | ((words << 4) & 0xFFF0000));
    return U8((pairs & 0x3F) | ((pairs << 2) & 0x3F00));
  }
  return stream;
}

constexpr int to_upper_bytes(int i, int half) { return i % 2 ? half * kBytes / 2 + i / 2 : kBytes; }

// A code with its exponent aligned to float16's is the float16 of its value over 2^(15 - bias), subnormals included.
template <int kElement>
MXQ_INLINE void store_as_halves(uint16_t* to, U8 codes) {
  unroll<2>([&](auto half) MXQ_LAMBDA {
    constexpr Element e = element(kElement);
    constexpr int kShift = 5 - e.ebits;
    const I16 top = I16(U16(shuffle<to_upper_bytes, half>(codes, U8{})) << (8 - e.bits()));
    I16 bits = (top >> kShift) & int16_t(0x8000 | (0x7FFF >> kShift));
    if (!e.has_inf && e.max_code < e.magnitude_mask()) bits |= (top & 0x7FFF) > int16_t(e.max_code << (16 - e.bits()));
    store(to + half * kBytes / 2, bits);
  });
}

// Decodes `count` values, a multiple of 16, and fetches as many from `ahead` bytes further on.
// With kExact the products need neither saturation nor rounding.
template <int kElement, bool kExact, class T>
void decode_values(const uint8_t* data, const uint8_t* end, int64_t ahead, int count, const float* factors,
                   int32_t shift, T* out) {
  constexpr Element e = element(kElement);
  alignas(64) uint16_t halves[kChunk];
  alignas(64) uint8_t nibbles[kChunk];
  for (int i = 0; i < count && !e.twos_complement; i += kBytes) {
    const U8 codes = load_codes<e.bits()>(data + i / 8 * e.bits(), end);
    e.bits() == 4 ? store(nibbles + i, codes) : store_as_halves<kElement>(halves + i, codes);
  }
  float table[16];
  unroll<16 / kLanes>([&](auto j) MXQ_LAMBDA { store(table + j * kLanes, decode(lane_index() + j * kLanes, e)); });
  const float limit = dtype_limit(kDtype<T>);
  for (int start = 0; start < count; start += 16) {
    prefetch(data, ahead + unsigned(start) / 8 * e.bits());
    const F32 factor = splat<F32>(factors[start >> shift]);
    unroll<16 / kLanes>([&](auto j) MXQ_LAMBDA {
      const int i = start + j * kLanes;
      const F32 value = e.twos_complement ? decode(widen(data + i), e)
                        : e.bits() == 4   ? lookup(table, widen(nibbles + i))
                                          : load_half(halves + i) * float(1 << (15 - e.bias));
      if constexpr (kExact) {
        store_exact(out + i, value * factor);
      } else {
        store_floats(out + i, apply_scale(value, factor, limit, e));
      }
    });
  }
}

// decode_values<kE2M1, true> for the main case, bfloat16, in 16-bit lanes and so twice as many at a time. From code 2
// on, a code is the value's exponent and first mantissa bit, counted from half the factor; code 1 is that half itself.
void decode_e2m1_to_bfloat16(const uint8_t* data, const uint8_t*, int64_t ahead, int count, const float* factors,
                             int32_t shift, BFloat16* out) {
  for (int i = 0; i < count; i += 2 * kLanes) {
    prefetch(data, ahead + unsigned(i) / 2);
    const U32 pairs = U32(widen(data + unsigned(i) / 2)), half = U32(splat<F32>(factors[i >> shift] * 0.5f));
    const U16 top = U16((pairs << 12) | (pairs << 24));
    const I16 code = I16((top >> 6) & 0x1C0), magnitude = (code > 0x40 ? code : I16{}) + I16(half | (half >> 16));
    store(out + i, U16(code > 0 ? magnitude : I16{}) | (top & 0x8000));
  }
}

class Decoder {
 public:
  Decoder(const Blocks& blocks, const float* tensor_scale)
      : blocks_(blocks),
        row_tensor_scales_(tensor_scale),
        tensor_scale_(tensor_scale && !blocks.format.rowwise ? *tensor_scale : 1.f) {}

  // The factors of `count` blocks. `out` has room for a vector more. Not for the interleaved layout.
  MXQ_INLINE void factors(int64_t first, int64_t count, float* out) const {
    const Blocks& b = blocks_;
    if (b.format.rowwise) return rowwise_factors(first, count, out);
    if (b.format.scale_type != MXQ_SCALE_ROW)
      return factors_of(b.scales + first, b.scales + b.total, count, splat<F32>(tensor_scale_), out);
    b.for_each_row(first, count, [&](int64_t row, int64_t, int64_t offset, int64_t n) {
      for (int64_t i = 0; i < n; i += kLanes * b.size)
        store(out + ((offset + i) >> b.shift), splat<F32>(b.row_scale(row)));
    });
  }

  // The factors of `count` block scales, which are readable up to `end`.
  MXQ_INLINE void factors_of(const uint8_t* bytes, const uint8_t* end, int64_t count, F32 tensor_scales,
                             float* out) const {
    struct Bytes {
      uint8_t bytes[kLanes];
    };
    // A loop for each type of scale, so that its constants stay in registers.
    const auto convert = [&](auto decode) MXQ_LAMBDA {
      const int64_t readable = lesser<int64_t>(count, end - bytes - (kLanes - 1));
      int64_t i = 0;
      for (; i < readable; i += kLanes) store(out + i, decode(widen(bytes + i)));
      for (; i < count; i += kLanes) store(out + i, decode(widen(load_before<Bytes>(bytes + i, end).bytes)));
    };
    if (blocks_.format.scale_type == MXQ_SCALE_E8M0)
      return convert([](I32 byte) MXQ_LAMBDA { return decode_e8m0(byte); });
    convert([tensor_scales, reciprocal = blocks_.format.reciprocal](I32 byte)
                MXQ_LAMBDA { return decode_e4m3(byte, tensor_scales, reciprocal); });
  }

  // The values of the runs' blocks, a chunk at most, side by side and as stored: padded, and not rotated back.
  // The caller will soon want the blocks that follow: the next chunk, or the next runs.
  template <class T>
  void values(const Runs& runs, T* out) const {
    const Blocks b = blocks_;  // a copy, which stores through byte pointers cannot alias
    const int count = runs.blocks * runs.count;
    const uint8_t *data = b.data + runs.first * b.stride, *end = b.data + b.total * b.stride;
    int64_t ahead = kChunk / 8 * element(b.format.element).bits();
    alignas(64) float block_factors[kChunkBlocks + kLanes];
    alignas(64) uint8_t payloads[kChunk];
    if (runs.count > 1 || b.format.interleaved) {
      gather(b, runs, payloads, block_factors);
      data = payloads, end = payloads + count * b.payload, ahead = 0;
    } else {
      prefetch(b.scales, runs.first + (kChunk >> b.shift));
      factors(runs.first, count, block_factors);
    }
    with_constant<kElementCount>(b.format.element, [&](auto e) MXQ_LAMBDA {
      const bool short_cut = exact<T>(block_factors, count);
      auto run = short_cut ? decode_values<e, true, T> : decode_values<e, false, T>;
      if constexpr (e == kE2M1 && kDtype<T> == MXQ_BFLOAT16) {
        if (short_cut && b.size >= 2 * kLanes) run = decode_e2m1_to_bfloat16;
      }
      run(data, end, ahead, count * b.size, block_factors, b.shift, out);
    });
  }

 private:
  __attribute__((noinline)) void rowwise_factors(int64_t first, int64_t count, float* out) const {
    const Blocks& b = blocks_;
    b.for_each_row(first, count, [&](int64_t row, int64_t, int64_t offset, int64_t n) {
      const int64_t done = offset >> b.shift;
      factors_of(b.scales + first + done, b.scales + b.total, ceil_div(n, b.size), splat<F32>(row_tensor_scales_[row]),
                 out + done);
    });
  }

  MXQ_INLINE void gather(const Blocks& b, const Runs& runs, uint8_t* payloads, float* block_factors) const {
    const bool by_row = b.format.scale_type == MXQ_SCALE_ROW || b.format.rowwise;
    const int64_t blocks = runs.blocks, count = blocks * runs.count, ahead = runs.count * runs.pitch;
    alignas(64) uint8_t scales[kChunkBlocks + kBytes];
    for (int64_t first = runs.first, done = 0; done < count; first += runs.pitch, done += blocks) {
      const uint8_t* const data = b.data + first * b.stride;
      if (b.format.interleaved) {
        for (int64_t i = 0; i < blocks; ++i) {
          b.copy_payload(payloads + (done + i) * b.payload, data + i * b.stride);
          scales[done + i] = data[i * b.stride + b.payload];
        }
        continue;
      }
      for (int64_t i = 0; i < blocks * b.payload; i += 64) prefetch<kToL2>(data, ahead * b.stride + i);
      prefetch<kToL2>(b.scales, first + ahead);
      memcpy(payloads + done * b.payload, data, blocks * b.payload);
      by_row ? factors(first, blocks, block_factors + done) : void(memcpy(scales + done, b.scales + first, blocks));
    }
    if (!by_row) factors_of(scales, scales + count, count, splat<F32>(tensor_scale_), block_factors);
  }

  // Whether decode_values may take its short cut. Only bfloat16 skips a rounding there; it holds any element times a
  // power of two, short of its subnormals.
  template <class T>
  MXQ_INLINE bool exact(const float* block_factors, int count) const {
    constexpr bool kTruncates = kDtype<T> == MXQ_BFLOAT16;
    if (kTruncates && blocks_.format.scale_type != MXQ_SCALE_E8M0) return false;
    const int32_t lowest = kTruncates ? as_int(0x1p-100f) : 0;
    const int32_t highest = as_int(dtype_limit(kDtype<T>)) - ((element(blocks_.format.element).emax() + 1) << 23);
    I32 outside = {};
    for (int i = 0; i < count; i += kLanes) {
      const I32 bits = load<I32>(block_factors + i);
      outside |= ((bits < lowest) | (bits > highest)) & (lane_index() < count - i);
    }
    return !any(outside);
  }

  const Blocks& blocks_;
  const float* const row_tensor_scales_;  // of a rowwise format
  const float tensor_scale_;              // of any other
};
