// Generates the noise of reference/noise.py, one block of tiles at a time. Each draw is multiplied by log₂e / τ.
#pragma once

#include "kernels/mc/tile.h"

namespace gmmhm::GMMHM_ISA {

class NoiseGenerator {
 public:
  // No sample block has more than `max_tile_count` tiles.
  NoiseGenerator(const KernelArguments& args, int max_tile_count);

  // Selects the random stream of this batch row.
  void select_row(int64_t row);
  // Selects the sample block that starts at `first_tile`: max_tile_count tiles, or fewer at the end of the row.
  void select_block(int64_t first_tile, int max_tile_count);

  int64_t get_first_tile() const { return first_tile_; }
  int get_tile_count() const { return tile_count_; }
  // [tile_count]: 1 for a sample, 0 for a padding lane.
  const Tile* get_valid_mask() const { return valid_mask_; }

  // Writes `channel_count` channels from `first_channel` to `output_ptr`, as consecutive arrays [tile_count,
  // channels_per_block]. The last array may have fewer channels. The channels must be all low-rank or all diagonal.
  void draw(int64_t first_channel, int64_t channel_count, Tile* output_ptr, int64_t channels_per_block) const;
  void draw(int64_t first_channel, int64_t channel_count, Tile* output_ptr) const {
    draw(first_channel, channel_count, output_ptr, channel_count);
  }

 private:
  static constexpr int kPhiloxRounds = 10;

  // The channel-independent terms of the first three Philox rounds for one tile's counters.
  struct PhiloxPrefix {
    UintVector round2_word2, round3_word0, round3_word2, round3_word3;
  };

  void generate_philox_bits(int64_t first_channel, int64_t channel_count, Tile* output_ptr) const;
  void generate_sobol_bits(int64_t first_channel, int64_t channel_count, Tile* output_ptr) const;
  void compute_sobol_scramble();

  const KernelArguments& args_;
  const float scale_;
  UintVector round_keys_[kPhiloxRounds][2];
  uint64_t stream_id_ = 0;
  int64_t first_tile_ = 0;
  int tile_count_ = 0;
  ScratchBuffer<Tile> valid_mask_;
  ScratchBuffer<PhiloxPrefix> prefixes_;
  ScratchBuffer<UintVector> scramble_multipliers_, scramble_addends_;  // each channel's Sobol scramble
};

}  // namespace gmmhm::GMMHM_ISA
