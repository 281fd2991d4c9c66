// Rounds a dense array to a custom format's values, as fake_quantize in mxquant/reference.py does.
//
// Blocks along rows, blocks along columns and tiles are all rectangles of a stack of matrices. A task takes a strip of
// them that lie side by side: it finds their maxima, then their scales, and rounds the values while they are in cache.
#pragma once

#include "memory.h"

// Rounds magnitudes to an element type's values. Unlike common/codes.h, it takes any width and makes no codes.
class ElementRounding {
 public:
  ElementRounding(const Element& e, int32_t mode)
      : max_(as_float(e.max_bits())),
        min_normal_(e.min_normal_bits()),
        mantissa_(e.mbits << 23),
        threshold_(mode == MXQ_ROUND_ZERO ? kInfBits
                   : mode == MXQ_ROUND_UP ? 0
                                          : as_int(0.5f) - (mode == MXQ_ROUND_AWAY)),
        ties_to_even_(mode == MXQ_ROUND_EVEN || mode == MXQ_ROUND_STOCHASTIC),
        has_no_mantissa_(e.mbits == 0) {}

  MXQ_INLINE F32 operator()(F32 magnitude) const {
    const Position p = position(magnitude);
    // Without mantissa bits, each binade adds one to the code, and so changes its parity.
    const I32 odd = (p.lower + (((p.binade - min_normal_) >> 23) & has_no_mantissa_)) & ties_to_even_;
    return to_float(I32(p.remainder) + odd > threshold_ ? p.lower + 1 : p.lower) * p.step;
  }

  // `noise` is uniform in [0, 2^kNoiseBits). The last place of 128 is 2^-16, so adding it rounds to as many bits.
  MXQ_INLINE F32 operator()(F32 magnitude, I32 noise) const {
    static_assert(kNoiseBits == 16);
    const Position p = position(magnitude);
    return to_float(p.lower + ((I32(p.remainder + 128.f) - as_int(128.f) + noise) >> kNoiseBits)) * p.step;
  }

  // A shorter way to the nearest value, with ties to an even count of steps, for up to 22 mantissa bits: adding a power
  // of two whose last place is one step rounds the magnitude.
  MXQ_INLINE F32 nearest(F32 magnitude) const {
    magnitude = lesser(magnitude, splat<F32>(max_));
    const F32 addend = F32(greater(I32(magnitude) & kInfBits, splat<I32>(min_normal_)) + ((23 << 23) - mantissa_));
    return (magnitude + addend) - addend;
  }

 private:
  // magnitude = (lower + remainder) * step, where `step` is the spacing of the values in the magnitude's binade.
  struct Position {
    I32 binade, lower;
    F32 remainder, step;
  };

  MXQ_INLINE Position position(F32 magnitude) const {
    magnitude = lesser(magnitude, splat<F32>(max_));
    const I32 binade = greater(I32(magnitude) & kInfBits, splat<I32>(min_normal_)), step = binade - mantissa_;
    const F32 steps = magnitude * F32((254 << 23) - step);
    const I32 lower = __builtin_convertvector(steps, I32);
    return {binade, lower, steps - to_float(lower), F32(step)};
  }

  const float max_;
  const int32_t min_normal_, mantissa_, threshold_, ties_to_even_, has_no_mantissa_;
};

// Lane i of the result is v[index[i]].
MXQ_INLINE F32 permute(F32 v, I32 index) {
#ifdef __clang__
  F32 result;
  for (int i = 0; i < kLanes; ++i) result[i] = v[index[i]];
  return result;
#else
  return __builtin_shuffle(v, index);
#endif
}

class FakeQuantizer {
 public:
  FakeQuantizer(const mxq_dense& x, void* out, const mxq_custom_format& format, uint64_t seed)
      : x_(x),
        out_(out),
        format_(format),
        element_{format.ebits, format.mbits, format.bias, format.max_code},
        rounding_(element_, format.rounding),
        seed_(seed),
        height_(lesser(format.block_height, x.length)),
        width_(lesser(format.block_width, x.inner)),
        strip_width_(lesser(width_ * blocks_in_a_strip(), x.inner)),
        bands_(ceil_div(x.length, height_)),
        strips_(ceil_div(x.inner, strip_width_)) {}

  int32_t run(const mxq_context& context) {
    if (format_.scale_type == MXQ_SCALE_E4M3) MXQ_TRY(find_tensor_scale(context));
    expect_writes(out_, x_.outer * x_.length * x_.inner * size_of(x_.dtype));
    return for_each_strip(context, [&](const Strip& strip, const Buffers& buffers) {
      for (int64_t block = 0; block < strip.blocks; block += kLanes) {
        const Scales scales = choose_scales(strip, block, block_maxima(buffers.maxima, strip, block));
        store(buffers.scales + block, scales.scale), store(buffers.multipliers + block, scales.multiplier);
      }
      with_dtype(x_.dtype, [&](auto zero) {
        using T = decltype(zero);
        with_constant<kMethods>(method(), [&](auto kind) MXQ_LAMBDA { round_values<T, kind>(strip, buffers); });
      });
    });
  }

 private:
  enum Method { kNearest, kGeneral, kStochastic, kMethods };

  // With mantissa bits, a code is even when its count of steps is, so the FPU's own ties are the right ones.
  Method method() const {
    if (format_.rounding == MXQ_ROUND_STOCHASTIC) return kStochastic;
    return format_.rounding == MXQ_ROUND_EVEN && format_.mbits > 0 && format_.mbits < 23 ? kNearest : kGeneral;
  }

  struct Strip {
    int64_t matrix, row, column, offset;  // of its first value
    int64_t height, width, blocks;
  };

  struct Buffers {
    int32_t *maxima, *block_of;   // for each column of a strip
    float *scales, *multipliers;  // for each block
  };

  // Values are multiplied by `multiplier` and rounded; float16 and float32 scales divide them instead.
  struct Scales {
    F32 scale, multiplier;
  };

  // A strip of one row stays in the L1 cache. Taller ones are wider, since memory is slow to read in short runs.
  int64_t blocks_in_a_strip() const {
    const int64_t blocks = ceil_div(height_ == 1 ? 2048 : 4096, width_);
    return blocks > kLanes / 2 || format_.scale_rule == MXQ_SEARCH ? round_up(blocks, kLanes) : blocks;
  }

  // Calls body(strip, buffers) with the maxima of the strip's columns in `buffers`, if they are needed.
  template <class Body>
  int32_t for_each_strip(const mxq_context& context, Body body) const {
    return parallel(context, x_.outer * bands_ * strips_, height_ * strip_width_, [&](int64_t begin, int64_t end) {
      const int64_t blocks = ceil_div(strip_width_, width_);
      const int64_t columns = round_up(strip_width_, kLanes) + kLanes, padded = round_up(blocks, kLanes) + kLanes;
      const Scratch<int32_t> integers(2 * columns);
      const Scratch<float> floats(2 * padded);
      if (!integers || !floats) return MXQ_OUT_OF_MEMORY;
      const Buffers buffers = {integers, integers + columns, floats, floats + padded};
      for (int64_t block = 0; block < blocks; ++block) {
        for (int64_t i = block * width_; i < lesser((block + 1) * width_, strip_width_); i += kLanes)
          store(buffers.block_of + i, splat<I32>(int32_t(block)));
      }
      store(buffers.block_of + strip_width_, splat<I32>(int32_t(blocks - 1)));
      for (int64_t index = begin; index < end; ++index) {
        const Strip strip = strip_at(index);
        if (!is_read_directly())
          with_dtype(x_.dtype, [&](auto zero) { column_maxima<decltype(zero)>(strip, buffers.maxima); });
        body(strip, buffers);
      }
      return MXQ_OK;
    });
  }

  Strip strip_at(int64_t index) const {
    const int64_t matrix = index / strips_ / bands_, row = index / strips_ % bands_ * height_;
    const int64_t column = index % strips_ * strip_width_, width = lesser(strip_width_, x_.inner - column);
    const int64_t offset = (matrix * x_.length + row) * x_.inner + column;
    return {matrix, row, column, offset, lesser(height_, x_.length - row), width, ceil_div(width, width_)};
  }

  template <class T>
  void column_maxima(const Strip strip, int32_t* maxima) const {
    const T* x = static_cast<const T*>(x_.data) + strip.offset;
    for (int64_t row = 0; row < strip.height; ++row, x += x_.inner) {
      for (int64_t i = 0; i < strip.width; i += kLanes) {
        prefetch(x + i, 4096);
        const I32 bits = magnitude_bits(load_floats(x + i, strip.width - i));
        store(maxima + i, row ? greater(bits, load<I32>(maxima + i)) : bits);
      }
    }
  }

  // Blocks of whole vectors in one row are read where they are, without the maxima of columns.
  MXQ_INLINE bool is_read_directly() const { return height_ == 1 && width_ % kLanes == 0 && x_.inner % width_ == 0; }

  // The maxima of kLanes blocks from `first` on, with zeros for those past the strip's end.
  MXQ_INLINE I32 block_maxima(const int32_t* columns, const Strip& strip, int64_t first) const {
    if (width_ == 1) return load<I32>(columns + first);
    I32 v[kLanes];
    if (is_read_directly()) {
      with_dtype(x_.dtype, [&](auto zero) MXQ_LAMBDA {
        const auto* const x = static_cast<const decltype(zero)*>(x_.data) + strip.offset + first * width_;
        unroll<kLanes>([&](auto b) MXQ_LAMBDA {
          v[b] = I32{};
          for (int64_t i = 0, end = first + b < strip.blocks ? width_ : 0; i < end; i += kLanes)
            v[b] = greater(v[b], magnitude_bits(load_floats(x + b * width_ + i)));
        });
      });
    } else if (width_ <= kLanes && (first + kLanes) * width_ <= strip.width) {
      const I32 inside = lane_index() < int32_t(width_);
      unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = load<I32>(columns + (first + b) * width_) & inside; });
    } else {
      for (int b = 0; b < kLanes; ++b) {
        const int64_t end = lesser((first + b + 1) * width_, strip.width);
        int64_t i = (first + b) * width_;
        I32 largest = {};
        for (; i + kLanes <= end; i += kLanes) largest = greater(largest, load<I32>(columns + i));
        v[b] = i < end ? greater(largest, load<I32>(columns + i) & (lane_index() < int32_t(end - i))) : largest;
      }
    }
    return reduce_each(v, [](I32 a, I32 b) MXQ_LAMBDA { return greater(a, b); });
  }

  int32_t find_tensor_scale(const mxq_context& context) {
    int32_t amax = 0;
    MXQ_TRY(for_each_strip(context, [&](const Strip& strip, const Buffers& buffers) {
      F32 largest = {};
      for (int64_t block = 0; block < strip.blocks; block += kLanes) {
        const I32 bits = block_maxima(buffers.maxima, strip, block);
        largest = greater(largest, F32(bits < kInfBits ? bits : I32{}));
      }
      const int32_t mine = as_int(across_lanes(largest, [](F32 a, F32 b) MXQ_LAMBDA { return greater(a, b); })[0]);
      int32_t seen = __atomic_load_n(&amax, __ATOMIC_RELAXED);
      while (seen < mine &&
             !__atomic_compare_exchange_n(&amax, &seen, mine, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      }
    }));
    // The loop is there for its floating-point mode.
    return for_each(context, 1, 1, [&](int64_t) { tensor_scale_ = tensor_scale_for(as_float(amax), element_); });
  }

  // The numbers, modulo 2^32, of kLanes neighbours in a row of a grid that has `rows` and `columns` for each matrix.
  // They count along the format's axis first.
  MXQ_INLINE U32 numbers(int64_t matrix, int64_t row, int64_t column, uint32_t rows, uint32_t columns) const {
    const U32 across = U32(lane_index()) + uint32_t(column);
    const uint32_t first = uint32_t(matrix) * rows * columns;
    return format_.transposed ? across * rows + (first + uint32_t(row)) : across + (first + uint32_t(row) * columns);
  }

  MXQ_INLINE Scales choose_scales(const Strip& strip, int64_t block, I32 amax) const {
    const int32_t type = format_.scale_type, rule = format_.scale_rule;
    Scales scales = {};
    if (type == MXQ_SCALE_E8M0 || type == MXQ_SCALE_E4M3) {
      I32 noise = {};
      if (rule == MXQ_STOCHASTIC) {
        const Stream stream = scale_stream(seed_, 0);
        const U32 index = numbers(strip.matrix, strip.row / height_, strip.column / width_ + block, bands_,
                                  ceil_div(x_.inner, width_));
        noise = I32(random_bits(index * kGolden + stream.state, stream.key));
      }
      const BlockScale<I32> first = type == MXQ_SCALE_E8M0
                                        ? e8m0_scale(amax, noise, scale_rule(element_, rule))
                                        : e4m3_scale(amax, tensor_scale_, rule == MXQ_CEIL, element_);
      scales = {scale_of(first.byte), first.multiplier};
      if (rule == MXQ_SEARCH) scales = search(strip, block, first);
    } else if (const F32 wanted = F32(amax) / as_float(element_.max_bits()); type == MXQ_SCALE_FLOAT16) {
      const ElementRounding to_half({5, 10, 15, 0x7BFF}, rule == MXQ_CEIL ? MXQ_ROUND_UP : MXQ_ROUND_EVEN);
      scales.scale = to_half(greater(wanted, splat<F32>(0x1p-24f)));
    } else {
      scales.scale = greater(wanted, splat<F32>(0x1p-126f));
    }
    return {amax < kInfBits ? scales.scale : F32(splat<I32>(kNanBits)), scales.multiplier};
  }

  MXQ_INLINE F32 scale_of(I32 byte) const {
    return format_.scale_type == MXQ_SCALE_E8M0 ? decode_e8m0(byte)
                                                : decode_magnitude(byte, element(kE4M3)) * tensor_scale_;
  }

  // Calls take(vectors, count) with a vector for each position in a block, along the format's axis first. Lane b is
  // for block `first` + b, and is zero past the strip's end.
  template <class T, class Take>
  MXQ_INLINE void for_each_position(const Strip& strip, int64_t first, Take take) const {
    const T* const x = static_cast<const T*>(x_.data) + strip.offset + first * width_;
    const int64_t left = strip.width - first * width_;
    const int64_t lines = format_.transposed ? width_ : strip.height, run = format_.transposed ? strip.height : width_;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < run; i += kLanes) {
        const int count = lesser<int64_t>(kLanes, run - i);
        F32 v[kLanes];
        if (!format_.transposed) {
          for (int64_t b = 0, at = i; b < kLanes; ++b, at += width_)
            v[b] = at < left ? load_floats(x + line * x_.inner + at, left - at) : F32{};
          transpose(v);
        } else {
          T values[kLanes][kLanes] = {};
          for (int j = 0; j < count; ++j) {
            const T* const row = x + (i + j) * x_.inner;
            for (int64_t b = 0, at = line; width_ > 1 && b < kLanes && at < left; ++b, at += width_)
              values[j][b] = row[at];
          }
          for (int j = 0; j < count; ++j)
            v[j] = width_ > 1 ? load_floats(values[j]) : load_floats(x + (i + j) * x_.inner, left);
        }
        take(v, count);
      }
    }
  }

  // ScaleSearch for blocks of any shape, in kLanes blocks from `block` on.
  Scales search(const Strip& strip, int64_t block, BlockScale<I32> first) const {
    constexpr int32_t kE4M3Steps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, -1, -2, -3, -4}, kE8M0Steps[] = {0, 1, -1};
    constexpr int kMost = sizeof kE4M3Steps / sizeof(int32_t);
    const bool is_e8m0 = format_.scale_type == MXQ_SCALE_E8M0;
    const int candidates = is_e8m0 ? sizeof kE8M0Steps / sizeof(int32_t) : kMost;
    const I32 lowest = splat<I32>(is_e8m0 ? 0 : 0x08), highest = splat<I32>(is_e8m0 ? 254 - element_.emax() : 0x7E);
    I32 bytes[kMost];
    F32 multipliers[kMost], errors[kMost] = {};
    for (int c = 0; c < candidates; ++c) {
      bytes[c] = lesser(greater(first.byte + (is_e8m0 ? kE8M0Steps : kE4M3Steps)[c], lowest), highest);
      multipliers[c] =
          is_e8m0 ? decode_e8m0(254 - bytes[c]) : (1.f / tensor_scale_) / decode_magnitude(bytes[c], element(kE4M3));
    }
    with_dtype(x_.dtype, [&](auto zero) {
      for_each_position<decltype(zero)>(strip, block, [&](const F32* values, int count) {
        add_errors(values, count, multipliers, errors, candidates);
      });
    });
    F32 least = F32(splat<I32>(kInfBits));
    BlockScale<I32> best = first;
    for (int c = 0; c < candidates; ++c) {
      const F32 ratio = first.multiplier / multipliers[c], error = errors[c] * (ratio * ratio);
      const I32 better = error < least;
      best = {better ? bytes[c] : best.byte, better ? multipliers[c] : best.multiplier};
      least = better ? error : least;
    }
    return {scale_of(best.byte), best.multiplier};
  }

  // Adds the squared rounding errors of `count` values, in order, under each candidate's multiplier.
  void add_errors(const F32* values, int count, const F32* multipliers, F32* errors, int candidates) const {
    const Element& e = element_;
    const ElementRounding rounding = rounding_;
    const float unit = as_float((127 - greater(e.emax() - 32, 0)) << 23);  // keeps the largest squares finite
    const bool is_nearest = format_.rounding != MXQ_ROUND_ZERO && e.mbits < 23 && unit == 1;
    for (int c = 0; c < candidates; ++c) {
      F32 error = errors[c];
      for (int i = 0; i < count; ++i) {
        const F32 scaled = F32(magnitude_bits(values[i])) * multipliers[c];
        const F32 miss = is_nearest ? scaled - rounding.nearest(scaled) : (scaled - rounding(scaled)) * unit;
        error += miss * miss;
      }
      errors[c] = error;
    }
  }

  template <class T, int kMethod>
  void round_values(const Strip strip, const Buffers buffers) const {
    // Copies, which the stores cannot alias.
    const ElementRounding rounding = rounding_;
    const bool divides = format_.scale_type == MXQ_SCALE_FLOAT16 || format_.scale_type == MXQ_SCALE_FLOAT32;
    const float limit = dtype_limit(kDtype<T>), zero = format_.twos_complement ? 0.f : -0.f;  // -0 + 0 is 0.
    const Stream stream = element_stream(seed_, 0);
    // The noise counts the padding of the last block along the format's axis.
    const uint32_t rows = format_.transposed ? round_up(x_.length, format_.block_height) : x_.length;
    const uint32_t columns = format_.transposed ? x_.inner : round_up(x_.inner, format_.block_width);
    const uint32_t advance = kLanes * (format_.transposed ? rows : 1);
    const int64_t ahead = strip.width * sizeof(T), width = width_;
    for (int64_t row = 0; row < strip.height; ++row) {
      const T* const x = static_cast<const T*>(x_.data) + strip.offset + row * x_.inner;
      T* const out = static_cast<T*>(out_) + strip.offset + row * x_.inner;
      U32 index = numbers(strip.matrix, strip.row + row, strip.column, rows, columns);
      const auto round_vector = [&](int64_t i, int64_t count, F32 scale, F32 multiplier) MXQ_LAMBDA {
        prefetch(x + i, ahead);
        const F32 value = load_floats(x + i, count);
        F32 magnitude = F32(magnitude_bits(value));
        magnitude = divides ? magnitude / scale : magnitude * multiplier;
        if constexpr (kMethod == kStochastic) {
          const U32 bits = random_bits((index >> 1) * kGolden + stream.state, stream.key);
          magnitude = rounding(magnitude, I32((index & 1) != 0 ? bits >> kNoiseBits : bits & 0xFFFF));
          index += advance;
        } else {
          magnitude = kMethod == kNearest ? rounding.nearest(magnitude) : rounding(magnitude);
        }
        const F32 element = F32(I32(magnitude) | (I32(value) & ~kAbsMask)) + zero;
        store_floats(out + i, saturate(element * scale, limit), count);
      };
      int64_t i = 0;
      for (int64_t block = 0; width % kLanes == 0 && i + width <= strip.width; ++block) {  // a scale for each vector
        const F32 scale = splat<F32>(buffers.scales[block]), multiplier = splat<F32>(buffers.multipliers[block]);
        for (const int64_t end = i + width; i < end; i += kLanes) round_vector(i, kLanes, scale, multiplier);
      }
      for (; i < strip.width; i += kLanes) {
        const int32_t first = buffers.block_of[i];
        const I32 lanes = load<I32>(buffers.block_of + i) - first;
        round_vector(i, strip.width - i, permute(load<F32>(buffers.scales + first), lanes),
                     permute(load<F32>(buffers.multipliers + first), lanes));
      }
    }
  }

  const mxq_dense x_;
  void* const out_;
  const mxq_custom_format format_;
  const Element element_;
  const ElementRounding rounding_;
  const uint64_t seed_;
  const int64_t height_, width_;  // of a block
  const int64_t strip_width_;
  const int64_t bands_, strips_;  // how many strips lie down a matrix, and across it
  float tensor_scale_ = 1;
};

int32_t fake_quantize(const mxq_context& context, const mxq_dense& x, void* out, const mxq_custom_format& format,
                      const int64_t* seed) {
  if (!x.outer || !x.length || !x.inner) return MXQ_OK;
  return FakeQuantizer(x, out, format, seed ? *seed : 0).run(context);
}
