// Encoding one chunk: block maxima, then scales, then codes.
#pragma once

#include "search.h"

// The float32 bits of the largest magnitude in each of kLanes blocks.
template <class T>
MXQ_INLINE I32 block_maxima(const T* x, int32_t size) {
  constexpr int kStep = kBytes / sizeof(T);
  I32 v[kLanes];
  if (sizeof(T) == 4 || size < kStep) {
    unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = magnitude_bits(load_floats(x + b * size)); });
    for (int i = kLanes; i < size; i += kLanes) {
      unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = greater(v[b], magnitude_bits(load_floats(x + b * size + i))); });
    }
    return reduce_each(v, [](I32 a, I32 b) MXQ_LAMBDA { return greater(a, b); });
  }
  // 16-bit magnitudes order as their bits do too, twice as many at a time.
  const auto larger = [](I32 a, I32 b) MXQ_LAMBDA { return I32(greater(I16(a), I16(b))); };
  unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = load<I32>(x + b * size) & 0x7FFF7FFF; });
  for (int i = kStep; i < size; i += kStep) {
    unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = larger(v[b], load<I32>(x + b * size + i) & 0x7FFF7FFF); });
  }
  const I32 pairs = reduce_each(v, larger);
  const F32 upper = F32(greater(pairs & ~0xFFFF, pairs << 16));
  if constexpr (kDtype<T> == MXQ_FLOAT16) {
    BFloat16 bits[kLanes];
    store_exact(bits, upper);
    return I32(load_half(&bits->bits));
  }
  return I32(upper);
}

constexpr int low_three_bytes(int i, int) { return i < kBytes / 4 * 3 ? i / 3 * 4 + i % 3 : 0; }

// Stores a vector of codes as a little-endian stream of kBits each.
template <int kBits>
MXQ_INLINE void store_codes(uint8_t* to, U8 codes) {
  if constexpr (kBits == 8) store(to, codes);
  if constexpr (kBits == 4) {
    typedef uint8_t Half __attribute__((vector_size(kBytes / 2)));
    store(to, __builtin_convertvector(U16(codes) | (U16(codes) >> 4), Half));
  }
  if constexpr (kBits == 6) {
    const U32 pairs = U32((U16(codes) & 0x3F) | ((U16(codes) >> 2) & 0xFC0));
    const U8 words = U8((pairs & 0xFFF) | ((pairs >> 4) & 0xFFF000));
    const U8 stream = shuffle<low_three_bytes>(words, words);
    memcpy(to, &stream, kBytes / 4 * 3);
  }
}

enum Rounding { kNearest, kStochastic, kFbgemm };

// Encodes `count` values, a multiple of kBytes. `max_code` is lower than e2m3's own for Q5_0.
template <int kElement, Rounding kRounding, class T>
void encode_values(const T* x, int count, const float* multipliers, int32_t shift, const uint16_t* noise,
                   int8_t max_code, uint8_t* out, Ahead next) {
  constexpr Element e = element(kElement);
  for (int start = 0; start < count; start += kBytes, out += kBytes * e.bits() / 8) {
    const int64_t ahead = next.offset(start * sizeof(T));
    for (size_t line = 0; line < kBytes * sizeof(T); line += 64) prefetch(next.start, ahead + line);
    I32 codes[4], signs[4];
    unroll<4>([&](auto j) MXQ_LAMBDA {
      const int i = start + j * kLanes;
      signs[j] = I32(load_floats(x + i));
      const F32 magnitude = F32(signs[j] & kAbsMask) * multipliers[(start + (j * kLanes & ~15)) >> shift];
      if constexpr (kRounding == kNearest) codes[j] = encode_nearest(magnitude, e);
      if constexpr (kRounding == kStochastic) codes[j] = encode_stochastic(magnitude, widen(noise + i), e);
      if constexpr (kRounding == kFbgemm) codes[j] = encode_fbgemm(magnitude, e);
    });
    // Saturation keeps signs, so they are applied to bytes, four times as many at a time.
    const I8 code = kElement == kE2M3 ? lesser(narrow(codes), splat<I8>(max_code)) : narrow(codes);
    const I8 signed_code = e.twos_complement ? -code : code | int8_t(e.magnitude_mask() + 1);
    store_codes<e.bits()>(out, U8(narrow(signs) < 0 ? signed_code : code));
  }
}

// The main case, bfloat16 to the nearest e2m1, in 16-bit lanes and so twice as many at a time. `origins` holds, in
// both halves, one more than the bits of a quarter of each block's scale, which must be a normal power of two.
//
// A magnitude's distance from there, over 32, counts quarter binades, and each midpoint between codes starts one.
// Midpoints whose first mantissa bit is set (0.75, 1.75, 3.5) round up, so values with that bit get their unit back.
void encode_bfloat16_to_e2m1(const BFloat16* x, int count, const int32_t* origins, int32_t shift, uint8_t* out,
                             Ahead next) {
  // Quarters 0 to 5 give code 1, and the table adds to that from quarter 5 on.
  static constexpr int8_t kAboveOne[kBytes] = {0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6};
  const U8 table = byte_table(kAboveOne);
  for (int start = 0; start < count; start += kBytes, out += kBytes / 2) {
    const int64_t ahead = next.offset(start * 2);
    for (int line = 0; line < kBytes * 2; line += 64) prefetch(next.start, ahead + line);
    I16 bits[2], quarters[2];
    unroll<2>([&](auto j) MXQ_LAMBDA {
      const int i = start + j * kBytes / 2;
      bits[j] = load<I16>(x + i);
      const U16 magnitude = U16(bits[j] & 0x7FFF), origin = U16(splat<I32>(origins[i >> shift]));
      quarters[j] = I16(magnitude - origin + ((magnitude >> 6) & 1)) >> 5;
    });
    const I8 quarter = narrow(quarters[0], quarters[1]);
    const I8 index = lesser(greater(quarter, splat<I8>(int8_t(5))) - 5, splat<I8>(int8_t(12)));
    const I8 code = I8(lookup(table, U8(index))) - (quarter >= 0);
    store_codes<4>(out, U8(narrow(bits[0], bits[1]) < 0 ? code | 8 : code));
  }
}

class Encoder {
 public:
  Encoder(const Blocks& blocks, const mxq_rounding& rounding, float tensor_scale)
      : blocks_(blocks),
        rule_(scale_rule(blocks.format)),
        tensor_scale_(tensor_scale),
        seed_(rounding.seed ? *rounding.seed : 0),
        first_block_(rounding.first_index / blocks.size),
        stochastic_(rounding.stochastic),
        main_case_(blocks.format.element == kE2M1 && blocks.format.scale_type == MXQ_SCALE_E8M0 &&
                   !blocks.format.fbgemm && !stochastic_ && blocks.size >= kBytes / 2) {}

  // x holds the runs' blocks side by side, and is readable up to a multiple of kLanes blocks.
  template <class T>
  void operator()(const T* x, const Runs& runs, Ahead next) {
    const Blocks& b = blocks_;
    const int count = runs.blocks * runs.count, padded = ceil_div(count, kLanes) * kLanes;
    if (rule_.noise_mask) draw_scale_noise(runs);
    if (stochastic_) draw_element_noise(runs);
    if (runs.count > 1) prefetch_output(runs);
    I32 largest = {}, tiny = {};
    for (int i = 0; i < padded; i += kLanes) {
      const I32 amax = block_maxima(x + i * b.size, b.size);
      BlockScale<I32> scale = choose_scale(amax, i);
      if (b.format.scale_rule == MXQ_SEARCH)
        scale = ScaleSearch(x, i * b.size, b.size, next).best(scale, b.format, tensor_scale_);
      store(maxima_ + i, amax);
      store(multipliers_ + i, scale.multiplier);
      const I8 bytes = narrow({scale.byte - 128, I32{}, I32{}, I32{}}) ^ -128;
      memcpy(scales_ + i, &bytes, kLanes);
      largest = greater(largest, amax);
      if constexpr (kDtype<T> == MXQ_BFLOAT16) {
        // Any scale serves a block of zeros.
        const I32 byte = amax == 0 ? splat<I32>(127) : scale.byte,
                  origin = ((greater(byte, splat<I32>(2)) - 2) << 7) + 1;
        store(origins_ + i, origin | (origin << 16));
        tiny |= byte < 3;
      }
    }

    const bool in_place = runs.count == 1 && count == padded && !b.format.interleaved;
    uint8_t* const out = in_place ? b.data + runs.first * b.stride : payloads_;
    if (kDtype<T> == MXQ_BFLOAT16 && main_case_ && !any(tiny)) {
      encode_bfloat16_to_e2m1(reinterpret_cast<const BFloat16*>(x), padded * b.size, origins_, b.shift, out, next);
    } else {
      with_constant<kElementCount>(b.format.element, [&](auto e) MXQ_LAMBDA {
        auto encode = stochastic_ ? encode_values<e, kStochastic, T> : encode_values<e, kNearest, T>;
        if constexpr (element(e).bits() == 4) {
          if (b.format.fbgemm && !stochastic_) encode = encode_values<e, kFbgemm, T>;
        }
        encode(x, padded * b.size, multipliers_, b.shift, noise_, cast_element(b.format).max_code, out, next);
      });
    }
    if (any(largest >= kInfBits)) {
      for (int i = 0; i < count; ++i) {
        if (maxima_[i] >= kInfBits) memset(out + i * b.payload, 0, b.payload);
      }
    }
    write_out(runs, in_place);
  }

 private:
  MXQ_INLINE BlockScale<I32> choose_scale(I32 amax, int i) const {
    const mxq_format& f = blocks_.format;
    if (f.scale_type == MXQ_SCALE_E8M0) return e8m0_scale(amax, load<I32>(scale_noise_ + i), rule_);
    if (f.scale_type == MXQ_SCALE_ROW) return {I32{}, splat<F32>(1.f)};
    return e4m3_scale(amax, tensor_scale_, f.scale_rule == MXQ_CEIL, cast_element(f));
  }

  // Both draw whole vectors; the next run overwrites the excess.
  void draw_scale_noise(const Runs& runs) {
    for (int64_t run = 0; run < runs.count; ++run) {
      const Stream stream = scale_stream(seed_, first_block_ + runs.first + run * runs.pitch);
      for (int i = 0; i < runs.blocks; i += kLanes) {
        store(scale_noise_ + run * runs.blocks + i,
              random_bits(stream.state + U32(lane_index() + i) * kGolden, stream.key));
      }
    }
  }

  void draw_element_noise(const Runs& runs) {
    constexpr int64_t kStreamLength = int64_t(1) << 33;
    uint16_t* to = noise_;
    for (int64_t run = 0; run < runs.count; ++run) {
      int64_t index = (first_block_ + runs.first + run * runs.pitch) * blocks_.size;
      for (const int64_t end = index + runs.blocks * blocks_.size; index < end;) {
        const int64_t count = lesser(end - index, kStreamLength - index % kStreamLength);
        const Stream stream = element_stream(seed_, index);
        U32 state = stream.state + U32(lane_index()) * kGolden;
        for (int i = 0; i < count; i += 2 * kLanes, state += kLanes * kGolden)
          store(to + i, random_bits(state, stream.key));
        index += count, to += count;
      }
    }
  }

  // Short runs that lie far apart would each wait for memory in write_out().
  void prefetch_output(const Runs& runs) const {
    const Blocks& b = blocks_;
    for (int64_t run = 0, first = runs.first; run < runs.count; ++run, first += runs.pitch) {
      for (int64_t i = 0; i < runs.blocks * b.stride; i += 64) prefetch(b.data, first * b.stride + i);
      prefetch(b.scales, first);
    }
  }

  void write_out(const Runs& runs, bool payloads_done) {
    const Blocks b = blocks_;  // a copy, which stores through byte pointers cannot alias
    for (int64_t run = 0; run < runs.count; ++run) {
      const int64_t first = runs.first + run * runs.pitch;
      const uint8_t *payload = payloads_ + run * runs.blocks * b.payload, *scales = scales_ + run * runs.blocks;
      uint8_t* to = b.data + first * b.stride;
      if (b.format.interleaved) {
        for (int64_t i = 0, count = runs.blocks; i < count; ++i) {
          b.copy_payload(to + i * b.stride, payload + i * b.payload);
          to[i * b.stride + b.payload] = scales[i];
        }
        continue;
      }
      if (!payloads_done) memcpy(to, payload, runs.blocks * b.payload);
      if (b.format.scale_type != MXQ_SCALE_ROW) memcpy(b.scales + first, scales, runs.blocks);
    }
  }

  const Blocks& blocks_;
  const ScaleRule rule_;
  const float tensor_scale_;
  const uint64_t seed_;
  const int64_t first_block_;
  const bool stochastic_, main_case_;
  alignas(64) uint16_t noise_[kChunk + 2 * kLanes];
  alignas(64) uint32_t scale_noise_[kChunkBlocks + kLanes] = {};
  alignas(64) int32_t maxima_[kChunkBlocks], origins_[kChunkBlocks];
  alignas(64) float multipliers_[kChunkBlocks];
  alignas(64) uint8_t scales_[kChunkBlocks], payloads_[kChunk];
};
