// EM on a GPU in one cooperative launch: sort by group, fit every group, write the posteriors.
//
// Group sizes are never copied to the host, so the kernel assigns groups to threads itself. Block b owns the segment of
// the sorted losses that starts at index b · segment_size. A group's ThreadGroup is
//
//   one warp                                  if it has at most segment_size / 4 losses,
//   the blocks whose segments start in it     if there are any,
//   the block whose segment contains it       otherwise.
//
// A block thus belongs to at most one multi-block ThreadGroup and processes that one first, so it cannot deadlock.
#undef NDEBUG  // the assertion on group ids validates user input, so release builds keep it
#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
#include <stdexcept>
#include <string>

#include "kernels/em/grid.cuh"
#include "kernels/em/sort.cuh"

namespace gmmhm::em {
namespace {

constexpr unsigned kMinSegmentSize = 4 * BLOCK_THREADS;
// Up to this loss_count, inter-block communication costs more than it saves.
constexpr unsigned kMaxSingleBlockLosses = 16 * BLOCK_THREADS;

__device__ float compute_odds_ratio(float log_odds) { return exp2f(-fabsf(log_odds)); }

template <unsigned kStride>
__device__ __forceinline__ SufficientStatistics<float> accumulate_thread(const ScoreModel& model,
                                                                         const float* losses_ptr, unsigned begin,
                                                                         unsigned end) {
  SufficientStatistics<float> sums{};
  const auto accumulate_loss = [&](unsigned, float x) {
    const ScoreComparison<float> scores = compare_scores(model, x);
    const float odds_ratio = compute_odds_ratio(scores.log_odds);
    accumulate_statistics(sums, model, x, compute_posteriors(scores.log_odds, odds_ratio));
    sums.terms[kLogLikelihood] += scores.max_score + log2f(1 + odds_ratio);
  };
  for_each_strided(begin, end, kStride, [&](unsigned i) { return losses_ptr[i]; }, accumulate_loss);
  return sums;
}

// Butterfly reduction. Addition is commutative, so the result is bit-identical in every lane.
__device__ __forceinline__ float warp_reduce_sum(float x) {
#pragma unroll
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) x += __shfl_xor_sync(kFullWarpMask, x, lane_mask);
  return x;
}

struct WarpThreadGroup {
  const float* losses_ptr;
  unsigned loss_count;

  __device__ bool is_leader() const { return get_lane_index() == 0; }

  __device__ __forceinline__ SufficientStatistics<float> run_e_step(const ScoreModel& model) const {
    SufficientStatistics<float> sums = accumulate_thread<kWarpSize>(model, losses_ptr, get_lane_index(), loss_count);
#pragma unroll
    for (float& term : sums.terms) term = warp_reduce_sum(term);
    return sums;
  }
};

struct BlockThreadGroup {
  const float* losses_ptr;
  unsigned loss_count;
  unsigned first_block, block_count;
  ExchangeBuffers* exchange_ptr;
  unsigned step_count = 0;

  __device__ bool is_leader() const { return blockIdx.x == first_block && threadIdx.x == 0; }

  // Warp t reduces terms[t], first within the block and then across the blocks.
  __device__ __forceinline__ SufficientStatistics<float> run_e_step(const ScoreModel& model) {
    __shared__ float thread_sums[kTermCount][BLOCK_THREADS];
    __shared__ SufficientStatistics<float> totals;
    const unsigned losses_per_block = ceil_div(loss_count, block_count);
    const unsigned begin = (blockIdx.x - first_block) * losses_per_block;
    const SufficientStatistics<float> local_sums = accumulate_thread<BLOCK_THREADS>(
        model, losses_ptr, begin + threadIdx.x, min(loss_count, begin + losses_per_block));
#pragma unroll
    for (int t = 0; t < kTermCount; ++t) thread_sums[t][threadIdx.x] = local_sums.terms[t];
    ++step_count;
    __syncthreads();
    if (get_warp_index() < kTermCount) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarpsPerBlock; ++w) sum += thread_sums[get_warp_index()][w * kWarpSize + get_lane_index()];
      sum = warp_reduce_sum(sum);
      if (block_count > 1) sum = reduce_across_blocks(sum);
      if (get_lane_index() == 0) totals.terms[get_warp_index()] = sum;
    }
    __syncthreads();
    return totals;
  }

  // Each block publishes its sum and polls those of all blocks. Two buffers alternate safely: a block that publishes
  // step s + 2 has read all sums of step s + 1, whose writers had finished reading step s.
  __device__ __forceinline__ float reduce_across_blocks(float block_sum) const {
    volatile TaggedSum* slots_ptr = (*exchange_ptr)[step_count % 2][get_warp_index()];
    const TaggedSum step_tag = TaggedSum(step_count) << 32;
    if (get_lane_index() == 0) slots_ptr[blockIdx.x] = step_tag | __float_as_uint(block_sum);
    __syncwarp();
    float sum;
    for (bool all_received = false; !all_received;) {
      TaggedSum tagged_sums[kMaxBlocks / kWarpSize];
#pragma unroll
      for (int row = 0; row < kMaxBlocks / kWarpSize; ++row) {
        const unsigned block = row * kWarpSize + get_lane_index();
        tagged_sums[row] = block < block_count ? slots_ptr[first_block + block] : step_tag;
      }
      sum = 0;
      all_received = true;
#pragma unroll
      for (const TaggedSum tagged_sum : tagged_sums) {
        all_received &= tagged_sum >> 32 == step_count;
        sum += __uint_as_float(unsigned(tagged_sum));
      }
      all_received = __all_sync(kFullWarpMask, all_received);
    }
    return warp_reduce_sum(sum);
  }
};

__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    fit_loss_gmm_kernel(const KernelArguments args, const Workspace workspace, const unsigned segment_size) {
  const unsigned loss_count = args.loss_count, n_groups = args.n_groups, max_warp_losses = segment_size / 4;
  const bool has_groups = workspace.sort_pass_count > 0;
  if (threadIdx.x < 2 * kTermCount) (*workspace.exchange_ptr)[threadIdx.x % 2][threadIdx.x / 2][blockIdx.x] = 0;
  if (has_groups) sort_by_group(args, workspace);
  sync_grid();

  const float* losses_ptr = has_groups ? workspace.loss_ptrs[0] : args.losses_ptr;
  const auto get_group_offset = [&](unsigned group_index) {
    return has_groups ? workspace.offsets_ptr[group_index] : group_index > 0 ? loss_count : 0;
  };
  const auto fit_and_store = [&](auto thread_group, unsigned group_index) {
    const GroupFit result = fit_group(thread_group, args, group_index);
    if (thread_group.is_leader()) {
      store_fit(args, group_index, result);
      workspace.models_ptr[group_index] = result.model;
    }
  };

  // A group too large for a warp contains an index that is a multiple of segment_size / 4, so four probes find all
  // groups of this block.
  const unsigned segment_start = blockIdx.x * segment_size;
  for (unsigned probe_index = segment_start; probe_index < min(loss_count, segment_start + segment_size);
       probe_index += max_warp_losses) {
    const unsigned group_index =
        find_partition_point(n_groups, [&](unsigned g) { return get_group_offset(g + 1) <= probe_index; });
    const unsigned begin = get_group_offset(group_index), end = get_group_offset(group_index + 1);
    const unsigned first_segment = ceil_div(begin, segment_size);
    const unsigned segment_count = ceil_div(end, segment_size) - first_segment;
    if (end - begin <= max_warp_losses ||
        (probe_index > segment_start && (segment_count > 0 || begin + max_warp_losses <= probe_index))) {
      continue;
    }
    fit_and_store(BlockThreadGroup{losses_ptr + begin, end - begin, segment_count ? first_segment : blockIdx.x,
                                   max(segment_count, 1u), workspace.exchange_ptr},
                  group_index);
  }
  for (unsigned group_index = get_warp_index() * gridDim.x + blockIdx.x; group_index < n_groups;
       group_index += kWarpsPerBlock * gridDim.x) {
    const unsigned begin = get_group_offset(group_index), end = get_group_offset(group_index + 1);
    if (end - begin <= max_warp_losses) fit_and_store(WarpThreadGroup{losses_ptr + begin, end - begin}, group_index);
  }
  sync_grid();

  bool ids_in_range = true;
  const auto compute_log_odds = [&](unsigned i) {
    const uint64_t group_index = has_groups ? args.groups_ptr[i] : 0;
    ids_in_range &= group_index < n_groups;
    const ScoreModel model = workspace.models_ptr[group_index < n_groups ? group_index : 0];
    return compare_scores(model, args.losses_ptr[i]).log_odds;
  };
  for_each_strided(get_global_thread_index(), loss_count, get_global_thread_count(), compute_log_odds,
                   [&](unsigned i, float log_odds) {
                     args.clean_prob_ptr[i] = compute_posteriors(log_odds, compute_odds_ratio(log_odds)).values[0];
                   });
  // Assert only after the last grid barrier, when no block waits for another.
  assert(ids_in_range && "groups must be from 0 to n_groups - 1");
}

void check_cuda_error(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA EM kernel launch failed: ") + cudaGetErrorString(error) +
                           ". If the driver is older than the nvcc that built it, reinstall with "
                           "CMAKE_ARGS=-DGMMHM_CUDA=OFF, which runs EM on the CPU");
}

}  // namespace

size_t get_cuda_workspace_bytes(int32_t loss_count, int32_t n_groups, bool has_groups) {
  return Workspace(nullptr, loss_count, n_groups, has_groups).byte_count;
}

void fit_loss_gmm_cuda(const KernelArguments& args, void* workspace_ptr, int device, void* stream) {
  int multiprocessor_count = 0;
  check_cuda_error(cudaSetDevice(device));
  check_cuda_error(cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, device));
  const unsigned max_block_count = std::min(multiprocessor_count, kMaxBlocks), loss_count = args.loss_count;

  unsigned segment_size = std::max(kMinSegmentSize, 4 * ceil_div(loss_count, 4 * max_block_count));
  if (!args.groups_ptr && loss_count <= kMaxSingleBlockLosses) {
    segment_size = std::max(segment_size, 4 * ceil_div(loss_count, 4));
  }
  const unsigned block_count =
      std::clamp(ceil_div(args.n_groups, kWarpsPerBlock), ceil_div(loss_count, segment_size), max_block_count);

  KernelArguments args_copy = args;
  Workspace workspace(workspace_ptr, args.loss_count, args.n_groups, args.groups_ptr != nullptr);
  void* launch_arguments[] = {&args_copy, &workspace, &segment_size};
  // The template overload of cudaLaunchCooperativeKernel in CUDA 12.0 does not accept a function.
  const void* kernel_ptr = reinterpret_cast<const void*>(fit_loss_gmm_kernel);
  check_cuda_error(cudaLaunchCooperativeKernel(kernel_ptr, block_count, BLOCK_THREADS, launch_arguments, 0,
                                               static_cast<cudaStream_t>(stream)));
}

}  // namespace gmmhm::em
