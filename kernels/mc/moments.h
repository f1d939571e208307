// Chain rule from a logit to its loc, diag and factors: the moments Σ_s gradient · (1, ε_c, ε_R) over a sample block.
//
// This is a small matrix product, register-tiled as BLOCK_CLASSES classes by four of the 2 + R moments. The sums stay
// in registers for the whole sample block and are then reduced across lanes together.
#pragma once

#include "kernels/mc/tile.h"
#include "kernels/simd/shuffle.h"

namespace gmmhm::GMMHM_ISA {

// The size of one class block's moments: floats [2 + R, BLOCK_CLASSES], with 2 + R padded to a multiple of 4.
constexpr int64_t get_moment_count(int64_t rank) { return ceil_div(2 + rank, 4) * 4 * BLOCK_CLASSES; }

struct MomentAccumulator {
  FloatVector lane_sums[4 * BLOCK_CLASSES] = {};

  GMMHM_INLINE FloatVector& get_sum(int moment, int i) { return lane_sums[moment * BLOCK_CLASSES + i]; }
  GMMHM_INLINE void reduce_and_store(float* output_ptr) const {
    GMMHM_UNROLL
    for (int i = 0; i < 4 * BLOCK_CLASSES; i += kLaneCount) store(output_ptr + i, reduce_add_transposed(lane_sums + i));
  }
};

// The moments of low-rank channels 2..R-1 for N classes. `gradients_ptr` is [tile_count, BLOCK_CLASSES].
template <int N>
__attribute__((noinline, flatten)) void compute_remaining_moments(const Tile* gradients_ptr, int tile_count,
                                                                  const NoiseView& noise_view, float* output_ptr) {
  for (int64_t first_channel = 2; first_channel < noise_view.rank; first_channel += 4) {
    dispatch_constant<1, 4>(noise_view.rank - first_channel, [&](auto channel_count) {
      MomentAccumulator sums;
      const Tile *tile_gradients_ptr = gradients_ptr, *low_rank_ptr = noise_view.low_rank_ptr + first_channel;
      for (int t = 0; t < tile_count; ++t, tile_gradients_ptr += BLOCK_CLASSES, low_rank_ptr += noise_view.rank) {
        GMMHM_UNROLL
        for (int j = 0; j < 4; ++j) {
          FloatVector gradients[N];
          GMMHM_UNROLL
          for (int i = 0; i < N; ++i) gradients[i] = keep_in_register(tile_gradients_ptr[i][j]);
          GMMHM_UNROLL
          for (int r = 0; r < channel_count.value; ++r) {
            const FloatVector noise = keep_in_register(low_rank_ptr[r][j]);
            GMMHM_UNROLL
            for (int i = 0; i < N; ++i) sums.get_sum(r, i) += gradients[i] * noise;
          }
        }
      }
      sums.reduce_and_store(output_ptr + (2 + first_channel) * BLOCK_CLASSES);
    });
  }
}

// Writes the moments of N classes. get_gradient(t, i) returns a tile, which must then also be in `gradients_ptr`
// [tile_count, BLOCK_CLASSES].
template <int N, class GetGradient>
GMMHM_INLINE void compute_moments(GetGradient get_gradient, const Tile* gradients_ptr, int tile_count,
                                  const NoiseView& block_noise, float* output_ptr) {
  dispatch_constant<0, 2>(block_noise.rank, [&](auto channel_count) {
    MomentAccumulator sums;
    for (int t = 0; t < tile_count; ++t) {
      const NoiseView noise_view = block_noise.slice_tiles(t);
      GMMHM_UNROLL
      for (int i = 0; i < N; ++i) {
        const Tile gradient = get_gradient(t, i);
        sums.get_sum(0, i) += sum_tile(gradient);
        sums.get_sum(1, i) = dot_tiles(gradient, noise_view.diag_noise_ptr[i], sums.get_sum(1, i));
        GMMHM_UNROLL
        for (int r = 0; r < channel_count.value; ++r) {
          sums.get_sum(2 + r, i) = dot_tiles(gradient, noise_view.low_rank_ptr[r], sums.get_sum(2 + r, i));
        }
      }
    }
    sums.reduce_and_store(output_ptr);
  });
  if (block_noise.rank > 2) compute_remaining_moments<N>(gradients_ptr, tile_count, block_noise, output_ptr);
}

}  // namespace gmmhm::GMMHM_ISA
