// How the matmul reads a packed weight: a vector or two of rows at a time, transposed so that each row has a lane of
// its own, with a byte for each value. The four bytes in a lane are a "quad".
//
// A row is cut into "steps" of 128 inputs, and a step into four "parts" of 32. A "group" is the inputs of a part that
// share a scale: 16 for blocks of 16, and otherwise all 32.
#pragma once

#include "blocks.h"

constexpr int kStep = 128;

// A code's value in units of the smallest: e2m1's codes 0 to 7 give 0, 1, 2, 3, 4, 6, 8 and 12.
constexpr int integer_value(int code, const Element& e) {
  const int exponent = (code & e.magnitude_mask()) >> e.mbits, mantissa = code & ((1 << e.mbits) - 1);
  const int magnitude = exponent ? (mantissa + (1 << e.mbits)) << (exponent - 1) : mantissa;
  return code & (e.magnitude_mask() + 1) ? -magnitude : magnitude;
}

// What a quad's bytes mean for an element type. The values of e2m1, e2m3 and int8 are small multiples of a unit, and
// become unsigned integers for dot8: a value is (byte - offset) * unit. Any other type has its code in a byte's
// upper bits, and anything below it.
struct ByteCoding {
  constexpr explicit ByteCoding(const Element& e)
      : is_integer(e.ebits <= 2),
        nibbles(e.bits() == 4),
        offset(e.twos_complement ? 128
               : is_integer      ? integer_value(e.max_code, e)
                                 : 0),
        unit(1.f / (1 << (e.mbits + e.bias - 1))) {}

  // The input, of a part's 32, that a byte of a quad stands for. Nibbles are split where they lie, which gives one quad
  // the even inputs and the next the odd ones.
  constexpr int input_of(int quad, int byte) const {
    return nibbles ? quad / 2 * 8 + 2 * byte + quad % 2 : 4 * quad + byte;
  }

  bool is_integer, nibbles;
  int offset;
  float unit;
};

// The byte for each code of e2m1 or e2m3.
struct ByteTable {
  constexpr explicit ByteTable(const Element& e) : bytes() {
    for (int code = 0; code < 64; ++code) bytes[code] = integer_value(code, e) + ByteCoding(e).offset;
  }

  uint8_t bytes[64];
};

// The bytes for the codes that start at bit kFirst of each byte.
template <int kElement, int kFirst = 0>
MXQ_INLINE U8 to_bytes(U8 codes) {
  constexpr Element e = element(kElement);
  if constexpr (!ByteCoding(e).is_integer) {
    return U8(U16(codes) << (8 - e.bits() - kFirst));
  } else if constexpr (e.twos_complement) {
    return codes ^ 0x80;
  } else {
    static constexpr ByteTable kTable(e);
    return lookup_codes<e.bits()>(kTable.bytes, U8(U16(codes) >> kFirst));
  }
}

// Turns one of the four scale bytes in each lane into a float. The constants are members so that instructions read them
// from memory: where registers are short, GCC would otherwise build them anew for each use.
struct ScaleDecoder {
  // Byte 0 is the subnormal 2^-127. Byte 255 shifts to Inf, and Inf * 0 is a NaN.
  MXQ_INLINE F32 e8m0(U32 word, int byte) const {
    const I32 shifted = I32(byte == 3 ? word >> 1 : word << (23 - 8 * byte));
    const F32 factor = F32(greater(shifted & exponent_bits, smallest_e8m0));
    return mul_add(factor, zero, factor);
  }

  // A code whose exponent is aligned to float32's is its value over 2^120, subnormals included. All ones is a NaN.
  MXQ_INLINE F32 e4m3(U32 word, int byte) const {
    const I32 aligned = (I32(word << (24 - 8 * byte)) >> 4) & e4m3_bits;
    return F32(aligned | ((aligned & e4m3_nan) == e4m3_nan)) * e4m3_factor;
  }

  I32 exponent_bits = splat<I32>(kInfBits), smallest_e8m0 = splat<I32>(1 << 22);
  I32 e4m3_bits = splat<I32>(int32_t(0x87F00000)), e4m3_nan = splat<I32>(0x07F00000);
  F32 zero = {}, e4m3_factor = splat<F32>(0x1p120f);
};

// One part of kVectors * kLanes rows.
template <int kGroup, int kVectors = 1>
struct WeightPart {
  uint64_t step, part;
  U8 quads[8][kVectors];
  F32 factors[32 / kGroup][kVectors];
};

class WeightReader {
 public:
  WeightReader(const Linear& call, const Blocks& b)
      : b_(b), tensor_scales_(call.weight.tensor_scale), outputs_(call.outputs) {}

  // Calls body(WeightPart) for the rows from `output` on, from input `begin`, a multiple of kStep, to `end`. Rows past
  // the weight's end give arbitrary lanes. kUnroll keeps a step in registers, which pays if the body is short.
  template <int kElement, int kGroup, int kVectors, bool kUnroll, class Body>
  MXQ_INLINE void for_each_part(int64_t output, uint64_t begin, uint64_t end, Body body) const {
    constexpr int kBits = element(kElement).bits(), kGroups = 32 / kGroup;
    constexpr int kWordsPerPart = kBits == 4 ? 4 : 8, kWords = kLanes > kWordsPerPart ? kLanes : kWordsPerPart;
    constexpr int kPartsPerLoad = kWords / kWordsPerPart;
    // Nibbles are transposed before they become bytes, which halves the shuffles.
    const auto load_codes = [](const uint8_t* from) MXQ_LAMBDA {
      const U8 codes = kBits == 6 ? load_6_bits(from) : load_once<U8>(from);
      return kBits == 4 ? codes : to_bytes<kElement>(codes);
    };
    const int64_t row_bytes = b_.per_row * b_.payload;
    const uint8_t *const data = b_.data + output * row_bytes, *const data_end = b_.data + b_.total * b_.payload;
    const bool e8m0 = b_.format.scale_type == MXQ_SCALE_E8M0;
    F32 row_factors[kVectors];
    unroll<kVectors>([&](auto v) MXQ_LAMBDA { row_factors[v] = e8m0 ? F32{} : factors_of_rows(output + v * kLanes); });
    I32 scales[kVectors][16], words[kVectors][kWords];
    for (uint64_t step = begin / kStep; step * kStep < end; ++step) {
      const uint64_t first_scale = (step - begin / kStep) * kGroups % 16, left = end - step * kStep;
      for (int v = 0; v < kVectors && first_scale == 0; ++v) load_scales(output + v * kLanes, step * kStep, scales[v]);
      const auto read_vector = [&](WeightPart<kGroup, kVectors>& w, int v) MXQ_LAMBDA {
        unroll<8>([&](auto q) MXQ_LAMBDA {
          const U8 word = U8(words[v][w.part % kPartsPerLoad * kWordsPerPart + q * kWordsPerPart / 8]);
          if constexpr (kBits == 4) w.quads[q][v] = to_bytes<kElement, q % 2 * 4>(word);
          if constexpr (kBits > 4) w.quads[q][v] = word;
        });
        unroll<kGroups>([&](auto g) MXQ_LAMBDA {
          const uint64_t group = w.part * kGroups + g;
          const U32 word = U32(scales[v][first_scale + group / 4]);
          w.factors[g][v] = __builtin_expect(e8m0, kGroup == 32)
                                ? scale_decoder_.e8m0(word, group % 4)
                                : scale_decoder_.e4m3(word, group % 4) * row_factors[v];
        });
        // A row may end after the first group. The second meets zeros, but the next row's NaNs would still show.
        if (kGroups == 2 && __builtin_expect(w.part * 32 + 16 >= left, 0)) {
          w.factors[kGroups - 1][v] = F32{};
          if constexpr (!ByteCoding(element(kElement)).is_integer)
            unroll<4>([&](auto q) MXQ_LAMBDA { w.quads[4 + q][v] = U8{}; });
        }
      };
      const auto read_part = [&](uint64_t part) MXQ_LAMBDA {
        for (int v = 0; v < kVectors && part % kPartsPerLoad == 0; ++v) {
          load_columns(data + v * kLanes * row_bytes + (step * kStep + part * 32) / 8 * kBits, row_bytes, data_end,
                       kBits == 6 ? kBytes * 6 / 8 : kBytes, load_codes, words[v]);
        }
        WeightPart<kGroup, kVectors> w;
        w.step = step, w.part = part;
        unroll<kVectors>([&](auto v) MXQ_LAMBDA { read_vector(w, v); });
        body(w);
      };
      if constexpr (kUnroll) {
        unroll<4>([&](auto part) MXQ_LAMBDA {
          if (__builtin_expect(part * 32 < left, 1)) read_part(part);
        });
      } else {
        for (uint64_t part = 0, parts = opaque(lesser<uint64_t>(4, (left + 31) / 32)); part < parts; ++part)
          read_part(part);
      }
    }
  }

 private:
  // Puts word j of kLanes rows in columns[j]. decode(from) makes a vector of `piece` bytes, and may read kBytes.
  template <int kWords, class Decode>
  static MXQ_INLINE void load_columns(const uint8_t* from, int64_t pitch, const uint8_t* end, int piece, Decode decode,
                                      I32 (&columns)[kWords]) {
    uint8_t last_rows[kLanes][64];
    if (__builtin_expect(end - from < (kLanes - 1) * pitch + 64, 0)) {
      copy_last_rows(from, pitch, end, last_rows);
      from = last_rows[0], pitch = 64;
    }
    unroll<kWords / kLanes>([&](auto i) MXQ_LAMBDA {
      I32 v[kLanes];
      const uint8_t* pair = from + i * piece;  // One moving pointer needs fewer registers than one for each row.
      unroll<kLanes>([&](auto j) MXQ_LAMBDA {
        if (j > 0 && j % 2 == 0) pair = opaque(pair + 2 * pitch);
        v[j] = I32(decode(pair + j % 2 * pitch));
      });
      transpose(v);
      unroll<kLanes>([&](auto j) MXQ_LAMBDA { columns[i * kLanes + j] = v[j]; });
    });
  }

  __attribute__((noinline)) static void copy_last_rows(const uint8_t* from, int64_t pitch, const uint8_t* end,
                                                       uint8_t (&to)[kLanes][64]) {
    struct Line {
      uint8_t bytes[64];
    };
    for (int j = 0; j < kLanes; ++j) store(to[j], load_before<Line>(from + lesser(j * pitch, end - from), end));
  }

  // A scale byte for each of the 64 groups from `input` on. Under a row scale, all are e4m3's 1.
  __attribute__((noinline)) void load_scales(int64_t output, int64_t input, I32 (&columns)[16]) const {
    if (b_.format.scale_type == MXQ_SCALE_ROW) return void(memset(columns, 0x38, sizeof columns));
    const int64_t first = output * b_.per_row + (input >> b_.shift);
    load_columns(b_.scales + first, b_.per_row, b_.scales + b_.total, kBytes, load<U8>, columns);
    // A longer block repeats its byte. Going backwards overwrites only the bytes that are done.
    for (int word = 15; b_.size > 32 && word >= 0; --word) {
      U32 bytes = {};
      for (int i = 0; i < 4; ++i) {
        const int block = ((input & (b_.size - 1)) + (4 * word + i) * 32) >> b_.shift;
        bytes |= (U32(columns[block / 4]) >> (block % 4 * 8) & 0xFF) << (8 * i);
      }
      columns[word] = I32(bytes);
    }
  }

  // Each row's row scale or tensor scale.
  MXQ_INLINE F32 factors_of_rows(int64_t output) const {
    const auto of_rows = [&](const void* floats) MXQ_LAMBDA {
      const auto bytes = static_cast<const uint8_t*>(floats);
      return load_before<F32>(bytes + 4 * lesser(output, outputs_), bytes + 4 * outputs_);
    };
    if (b_.format.scale_type == MXQ_SCALE_ROW) return of_rows(b_.scales);
    const F32 factors = b_.format.rowwise ? of_rows(tensor_scales_) : splat<F32>(*tensor_scales_);
    return b_.format.reciprocal ? 1.f / factors : factors;
  }

  const Blocks& b_;
  const float* const tensor_scales_;
  const int64_t outputs_;
  const ScaleDecoder scale_decoder_{};
};
