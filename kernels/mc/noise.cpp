#include "kernels/mc/noise.h"

#include "kernels/simd/shuffle.h"

namespace gmmhm::GMMHM_ISA {
namespace {

constexpr uint32_t kPhiloxMultipliers[2] = {0xD2511F53, 0xCD9E8D57};
constexpr uint32_t kPhiloxKeyIncrements[2] = {0x9E3779B9, 0xBB67AE85};
constexpr uint32_t kFloatOneBits = 0x3F800000;  // bit pattern of 1.0f

// A Philox round has a latency of 9 cycles, of which one counter occupies the execution units for 3.
constexpr int kInterleavedCounters = 4;

GMMHM_INLINE UintVector splat_uint(uint32_t word) { return word + UintVector{}; }

GMMHM_INLINE void apply_philox_round(UintVector& w0, UintVector& w1, UintVector& w2, UintVector& w3,
                                     const UintVector* key_ptr) {
  UintVector high0, low0, high2, low2;
  multiply_wide(w0, kPhiloxMultipliers[0], high0, low0);
  multiply_wide(w2, kPhiloxMultipliers[1], high2, low2);
  w0 = xor3(high2, w1, key_ptr[0]), w1 = low2, w2 = xor3(high0, w3, key_ptr[1]), w3 = low0;
}

// Maps x = 1 + k/2²³ to the bin centre (k + ½)/2²³. The subtraction is exact.
template <class T>
GMMHM_INLINE T to_unit_interval(const T& x) {
  return x - (1 - 0x1p-24f);
}

// Eight vectors are transformed together. Fewer would not hide the latency of the polynomials.
using RandomBits = VectorPack<UintVector, 8>;
using Draws = VectorPack<FloatVector, 8>;

// Each pair of words (u, v) gives scale · √(-2 ln u) times the cosine and the sine of 2πv.
GMMHM_INLINE Draws apply_box_muller(const RandomBits& words, float scale) {
  const VectorPack<UintVector, 4> u{words[0], words[2], words[4], words[6]}, v{words[1], words[3], words[5], words[7]};
  // The top bit of v adds π to the angle, so it negates the radius. The other bits give the angle 2π(¼ - x), with |x| <
  // ¼.
  const Tile x = (0.75f - 0x1p-24f) - bit_cast_to_float(((v + v) & 0x7FFFFFu) | 0x3F000000u);
  const Tile unsigned_radius = sqrt(-0.0f - log2(to_unit_interval(bit_cast_to_float((u & 0x7FFFFFu) | kFloatOneBits))));
  const Tile radius = unsigned_radius * bit_cast_to_float((v * 512u & 0x80000000u) ^ bit_cast<uint32_t>(scale));
  // The coefficients are those of sin 2πx and cos 2πx, times √(2 ln 2).
  const Tile x2 = x * x;
  const Tile cosine =
      evaluate_polynomial(x2, 7.39788532f, -48.6760788f, 96.0778427f, -90.1304779f, 46.5509148f) * x * radius;
  const Tile sine = evaluate_polynomial(x2, 1.17741001f, -23.2410984f, 76.4546356f, -100.362816f, 66.2203445f) * radius;
  return {cosine[0], sine[0], cosine[1], sine[1], cosine[2], sine[2], cosine[3], sine[3]};
}

// scale · Φ⁻¹(u) with relative error below 1e-6. `words` are the bit patterns of floats in [1, 2). One polynomial
// covers the centre and both tails.
GMMHM_INLINE Draws apply_inverse_normal_cdf(const RandomBits& words, float scale) {
  const Draws u = to_unit_interval(bit_cast_to_float(words));
  const Draws t = sqrt(8.0f - log2(u * (1.0f - u))) - 4.2f;
  return evaluate_polynomial(t, 6.05951548f, 3.44922042f, -0.27257359f, -0.0595203564f, 0.153484777f, -0.103016518f,
                             0.0115632247f, 0.0344146527f, -0.021730097f, -0.00113677746f, 0.00506976154f,
                             -0.00130036718f) *
         ((u - 0.5f) * scale);
}

GMMHM_INLINE Draws convert_to_uniform(const RandomBits& words) {
  return to_unit_interval(bit_cast_to_float((words & 0x7FFFFFu) | kFloatOneBits));
}

// scale · ln(u / (1 - u)).
GMMHM_INLINE Draws apply_logistic_quantile(const RandomBits& words, float scale) {
  const Draws u = convert_to_uniform(words);
  return log2(u / (1.0f - u)) * float(scale * kLn2);
}

// scale · -ln(-ln u).
GMMHM_INLINE Draws apply_gumbel_quantile(const RandomBits& words, float scale) {
  return log2(log2(convert_to_uniform(words)) * float(-kLn2)) * float(-scale * kLn2);
}

// Transforms tiles of random bits to draws in place, two at a time. If tile_count is odd, the last tile is used
// twice.
template <Draws (*transform)(const RandomBits&, float)>
__attribute__((flatten)) void transform_bits(Tile* tiles_ptr, int64_t tile_count, float scale) {
  for (int64_t i = 0; i < tile_count; i += 2) {
    Tile &a = tiles_ptr[i], &b = tiles_ptr[std::min(i + 1, tile_count - 1)];
    const Draws z = transform(bit_cast_to_uint(Draws{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]}), scale);
    a = {z[0], z[1], z[2], z[3]};
    b = {z[4], z[5], z[6], z[7]};
  }
}

int64_t count_scramble_vectors(const KernelArguments& args) {
  return args.sobol_directions_ptr ? ceil_div(args.count_channels(), kLaneCount) : 0;
}

}  // namespace

NoiseGenerator::NoiseGenerator(const KernelArguments& args, int max_tile_count)
    : args_(args),
      scale_(get_logit_scale(args)),
      valid_mask_(max_tile_count),
      prefixes_(max_tile_count),
      scramble_multipliers_(count_scramble_vectors(args)),
      scramble_addends_(count_scramble_vectors(args)) {
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    for (int i = 0; i < 2; ++i) {
      round_keys_[round][i] = splat_uint(uint32_t(args.seed >> 32 * i) + round * kPhiloxKeyIncrements[i]);
    }
  }
}

void NoiseGenerator::select_row(int64_t row) {
  stream_id_ = args_.shared_noise ? 0 : args_.row_ids_ptr ? args_.row_ids_ptr[row] : row;
  compute_sobol_scramble();
}

// Computes each channel's scramble x → a·x + b of a point's digits, shifted left by 9 bits. The bit-reversed result is
// a float in [1, 2).
void NoiseGenerator::compute_sobol_scramble() {
  for (int64_t i = 0; i < count_scramble_vectors(args_); ++i) {
    UintVector a{}, b = bit_cast<UintVector>(make_lane_indices()) + uint32_t(i * kLaneCount);
    UintVector low = splat_uint(stream_id_), high = splat_uint(stream_id_ >> 32);
    for (const auto& key : round_keys_) apply_philox_round(a, b, low, high, key);
    scramble_multipliers_[i] = (a | 1u) << 9;
    scramble_addends_[i] = b << 9 | reverse_bits(splat_uint(kFloatOneBits));
  }
}

void NoiseGenerator::select_block(int64_t first_tile, int max_tile_count) {
  first_tile_ = first_tile;
  tile_count_ = std::min<int64_t>(max_tile_count, ceil_div(args_.sample_count, kSamplesPerTile) - first_tile);
  std::fill_n(&valid_mask_[0], tile_count_ - 1, splat_tile(1));
  const int remaining_samples = args_.sample_count - (first_tile + tile_count_ - 1) * kSamplesPerTile;
  for (int j = 0; j < 4; ++j) {
    valid_mask_[tile_count_ - 1][j] = 4 * make_lane_indices() + j < remaining_samples ? splat(1) : splat(0);
  }
  if (args_.sobol_directions_ptr) return;

  // The counter is (sample / 4, channel, row low, row high), and the channel affects one more word per round. This
  // precomputes the channel-independent terms of the first three rounds; `generate_philox_bits` adds the others.
  const uint32_t round1_word1 = uint32_t(stream_id_) * kPhiloxMultipliers[1];
  for (int t = 0; t < tile_count_; ++t) {
    UintVector high1, low1, high2, low2, high3, low3;
    multiply_wide(bit_cast<UintVector>(make_lane_indices()) + uint32_t((first_tile + t) * kLaneCount),
                  kPhiloxMultipliers[0], high1, low1);
    multiply_wide(high1 ^ uint32_t(stream_id_ >> 32) ^ round_keys_[0][1], kPhiloxMultipliers[1], high2, low2);
    multiply_wide(high2 ^ round1_word1 ^ round_keys_[1][0], kPhiloxMultipliers[0], high3, low3);
    prefixes_[t] = {low1 ^ round_keys_[1][1], low2 ^ round_keys_[2][0], high3 ^ round_keys_[2][1], low3};
  }
}

void NoiseGenerator::draw(int64_t first_channel, int64_t channel_count, Tile* output_ptr,
                          int64_t channels_per_block) const {
  using mc::Distribution;
  const Distribution distribution = first_channel < args_.rank ? Distribution::normal : args_.distribution;
  if (distribution == Distribution::none)
    return void(std::fill_n(output_ptr, tile_count_ * channel_count, splat_tile(0)));
  const bool use_sobol = args_.sobol_directions_ptr;
  const auto generate_bits = use_sobol ? &NoiseGenerator::generate_sobol_bits : &NoiseGenerator::generate_philox_bits;
  for (int64_t i = 0; i < channel_count; i += channels_per_block) {
    (this->*generate_bits)(first_channel + i, std::min(channels_per_block, channel_count - i),
                           output_ptr + i * tile_count_);
  }
  const auto transform = distribution == Distribution::logistic ? transform_bits<apply_logistic_quantile>
                         : distribution == Distribution::gumbel ? transform_bits<apply_gumbel_quantile>
                         : use_sobol                            ? transform_bits<apply_inverse_normal_cdf>
                                                                : transform_bits<apply_box_muller>;
  transform(output_ptr, tile_count_ * channel_count, scale_);
}

__attribute__((flatten)) void NoiseGenerator::generate_philox_bits(int64_t first_channel, int64_t channel_count,
                                                                   Tile* output_ptr) const {
  const uint32_t round1_word0 = (uint64_t(uint32_t(stream_id_)) * kPhiloxMultipliers[1] >> 32) ^ round_keys_[0][0][0];
  const int64_t item_count = tile_count_ * channel_count;
  const PhiloxPrefix* prefix_ptr = prefixes_;
  int64_t channel = 0;
  for (int64_t item = 0; item < item_count; item += kInterleavedCounters) {
    VectorPack<UintVector, kInterleavedCounters> w0, w1, w2, w3;
    Tile* destination_ptrs[kInterleavedCounters];
    GMMHM_UNROLL
    for (int counter = 0; counter < kInterleavedCounters; ++counter) {
      const uint64_t round2 = uint64_t(round1_word0 ^ uint32_t(first_channel + channel)) * kPhiloxMultipliers[0];
      multiply_wide(prefix_ptr->round2_word2 ^ uint32_t(round2 >> 32), kPhiloxMultipliers[1], w0[counter], w1[counter]);
      w0[counter] ^= prefix_ptr->round3_word0;
      w2[counter] = prefix_ptr->round3_word2 ^ uint32_t(round2);
      w3[counter] = prefix_ptr->round3_word3;
      destination_ptrs[counter] =
          output_ptr + std::min(item + counter, item_count - 1);  // surplus counters repeat the last item
      if (item + counter + 1 < item_count && ++channel == channel_count) channel = 0, ++prefix_ptr;
    }
    GMMHM_UNROLL
    for (int round = 3; round < kPhiloxRounds; ++round) {
      GMMHM_UNROLL
      for (int counter = 0; counter < kInterleavedCounters; ++counter) {
        apply_philox_round(w0[counter], w1[counter], w2[counter], w3[counter], round_keys_[round]);
      }
    }
    GMMHM_UNROLL
    for (int counter = 0; counter < kInterleavedCounters; ++counter) {
      *destination_ptrs[counter] =
          bit_cast_to_float(VectorPack<UintVector, 4>{w0[counter], w1[counter], w2[counter], w3[counter]});
    }
  }
}

// A point's digits are the XOR of one direction number for each set bit of its index (tile, lane, vector).
__attribute__((flatten)) void NoiseGenerator::generate_sobol_bits(int64_t first_channel, int64_t channel_count,
                                                                  Tile* output_ptr) const {
  constexpr int kLaneBits = __builtin_ctz(kLaneCount);
  for (int64_t i = 0; i < channel_count; ++i) {
    const int64_t channel = first_channel + i;
    const auto* sobol_directions_ptr =
        reinterpret_cast<const uint32_t*>(args_.sobol_directions_ptr) + channel * mc::kSobolBits;
    UintVector lane_digits{};
    for (int bit = 0; bit < kLaneBits; ++bit) {
      lane_digits ^= bit_cast<UintVector>((make_lane_indices() & 1 << bit) != 0) & sobol_directions_ptr[2 + bit];
    }
    const VectorPack<UintVector, 4> tile_digits{lane_digits, lane_digits ^ sobol_directions_ptr[0],
                                                lane_digits ^ sobol_directions_ptr[1],
                                                lane_digits ^ sobol_directions_ptr[0] ^ sobol_directions_ptr[1]};
    const uint32_t a = scramble_multipliers_[channel / kLaneCount][channel % kLaneCount];
    const uint32_t b = scramble_addends_[channel / kLaneCount][channel % kLaneCount];
    uint32_t digits = 0, previous_tile = 0;
    for (int t = 0; t < tile_count_; ++t) {
      const uint32_t tile = first_tile_ + t;
      for (uint32_t changed_bits = tile ^ previous_tile; changed_bits; changed_bits &= changed_bits - 1) {
        digits ^= sobol_directions_ptr[2 + kLaneBits + __builtin_ctz(changed_bits)];
      }
      previous_tile = tile;
      output_ptr[t * channel_count + i] =
          bit_cast_to_float(map_vectors([](UintVector x) { return reverse_bits(x); }, (tile_digits ^ digits) * a + b));
    }
  }
}

}  // namespace gmmhm::GMMHM_ISA
