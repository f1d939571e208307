// Grid-wide radix sort of the losses by group, inside the EM kernel. It is stable, so the order of every later sum
// depends only on the input. Up to 256 groups take one pass.
#pragma once

#include "kernels/em/grid.cuh"

namespace gmmhm::em {

// Sorts by the digit at bit `shift`. get_key(i) is the group of input_losses_ptr[i]. Each warp processes one contiguous
// range of the input.
template <class GetKey>
__device__ __forceinline__ void run_sort_pass(GetKey get_key, const float* input_losses_ptr, unsigned loss_count,
                                              int shift, unsigned* digit_counts_ptr, unsigned* keys_ptr,
                                              float* losses_ptr) {
  __shared__ unsigned warp_offsets[kWarpsPerBlock][kRadixSize];  // per-warp histogram, then per-warp output offsets
  __shared__ unsigned digit_totals[kRadixSize];
  const auto get_digit = [&](unsigned key) { return (key >> shift) % kRadixSize; };
  const unsigned losses_per_warp = ceil_div(loss_count, gridDim.x * kWarpsPerBlock);
  const unsigned begin = min(loss_count, (blockIdx.x * kWarpsPerBlock + get_warp_index()) * losses_per_warp),
                 end = min(loss_count, begin + losses_per_warp);
  unsigned* const cursors_ptr = warp_offsets[get_warp_index()];

  for (int digit = get_lane_index(); digit < kRadixSize; digit += kWarpSize) cursors_ptr[digit] = 0;
  __syncwarp();
  for_each_strided(begin + get_lane_index(), end, kWarpSize, get_key,
                   [&](unsigned, unsigned key) { atomicAdd(&cursors_ptr[get_digit(key)], 1u); });
  __syncthreads();

  // Thread d computes the output offsets of digit d: a prefix sum over digits, then blocks, then warps.
  const unsigned digit = threadIdx.x;
  unsigned offset = 0;
  if (digit < kRadixSize) {
    unsigned total = 0;
    for (int w = 0; w < kWarpsPerBlock; ++w) total += warp_offsets[w][digit];
    digit_counts_ptr[blockIdx.x * kRadixSize + digit] = total;
  }
  sync_grid();
  if (digit < kRadixSize) {
    unsigned total = 0;
    for (unsigned first_index = 0; first_index < gridDim.x; first_index += 16) {
#pragma unroll
      for (unsigned k = 0; k < 16; ++k) {  // 16 loads in flight
        const unsigned block = first_index + k;
        const unsigned digit_count = block < gridDim.x ? digit_counts_ptr[block * kRadixSize + digit] : 0;
        offset += block < blockIdx.x ? digit_count : 0;
        total += digit_count;
      }
    }
    digit_totals[digit] = total;
  }
  __syncthreads();
  if (digit < kRadixSize) {
    for (unsigned smaller_digit = 0; smaller_digit < digit; ++smaller_digit) offset += digit_totals[smaller_digit];
    for (int w = 0; w < kWarpsPerBlock; ++w) {
      const unsigned digit_count = warp_offsets[w][digit];
      warp_offsets[w][digit] = offset;
      offset += digit_count;
    }
  }
  __syncthreads();

  // BLOCK_ROWS rows are loaded first, because __syncwarp would otherwise serialise the loads.
  constexpr int BLOCK_ROWS = 4;
  for (unsigned first_index = begin; first_index < end; first_index += BLOCK_ROWS * kWarpSize) {
    unsigned key[BLOCK_ROWS];
    float loss[BLOCK_ROWS];
#pragma unroll
    for (int row = 0; row < BLOCK_ROWS; ++row) {
      const unsigned i = min(first_index + row * kWarpSize + get_lane_index(), end - 1);
      key[row] = get_key(i);
      loss[row] = input_losses_ptr[i];
    }
#pragma unroll
    for (int row = 0; row < BLOCK_ROWS; ++row) {
      const bool is_valid = first_index + row * kWarpSize + get_lane_index() < end;
      unsigned& cursor = cursors_ptr[get_digit(key[row])];
      const unsigned peer_mask = __match_any_sync(kFullWarpMask, is_valid ? get_digit(key[row]) : kRadixSize);
      const unsigned peer_rank = __popc(peer_mask & ((1u << get_lane_index()) - 1)), sorted_index = cursor + peer_rank;
      __syncwarp();
      if (is_valid) {
        if (peer_rank == 0) cursor = sorted_index + __popc(peer_mask);
        keys_ptr[sorted_index] = key[row];
        losses_ptr[sorted_index] = loss[row];
      }
      __syncwarp();
    }
  }
  sync_grid();
}

// Fills workspace.loss_ptrs[0] and workspace.offsets_ptr, which are valid after the next grid barrier. A group id out
// of range is treated as n_groups - 1.
__device__ __forceinline__ void sort_by_group(const KernelArguments& args, const Workspace& workspace) {
  const unsigned loss_count = args.loss_count, n_groups = args.n_groups;
  for (int pass = 0; pass < workspace.sort_pass_count; ++pass) {
    const bool writes_buffer0 = (workspace.sort_pass_count - pass) % 2;
    const unsigned* keys_ptr = writes_buffer0 ? workspace.key_ptrs[1] : workspace.key_ptrs[0];
    const auto get_key = [&](unsigned i) {
      if (pass > 0) return keys_ptr[i];
      return uint64_t(args.groups_ptr[i]) < n_groups ? unsigned(args.groups_ptr[i]) : n_groups - 1;
    };
    const float* input_losses_ptr = pass == 0        ? args.losses_ptr
                                    : writes_buffer0 ? workspace.loss_ptrs[1]
                                                     : workspace.loss_ptrs[0];
    run_sort_pass(get_key, input_losses_ptr, loss_count, pass * kRadixBits, workspace.digit_counts_ptr,
                  writes_buffer0 ? workspace.key_ptrs[0] : workspace.key_ptrs[1],
                  writes_buffer0 ? workspace.loss_ptrs[0] : workspace.loss_ptrs[1]);
  }

  // One binary search per group stays load-balanced when many consecutive groups are empty.
  for (unsigned group_index = get_global_thread_index(); group_index <= n_groups;
       group_index += get_global_thread_count()) {
    workspace.offsets_ptr[group_index] =
        find_partition_point(loss_count, [&](unsigned i) { return workspace.key_ptrs[0][i] < group_index; });
  }
}

}  // namespace gmmhm::em
