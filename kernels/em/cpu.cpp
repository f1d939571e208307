// EM on the CPU. All threads cooperate on each large group; smaller groups are scheduled dynamically, one thread each.
#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels/em/mixture.h"
#include "kernels/simd/math.h"
#include "kernels/simd/threads.h"

namespace gmmhm::GMMHM_ISA {
namespace {

using em::KernelArguments;
using em::ScoreModel;
using em::SufficientStatistics;

// Each block of losses is summed separately and the block sums are added in order, independent of thread assignment.
constexpr int64_t BLOCK_LOSSES = 2048;
constexpr int64_t kMinLossesPerThread = 2 * BLOCK_LOSSES;  // less work costs no more than the barrier after it
constexpr int BLOCK_VECTORS = 64;                          // a product of this many values up to 2 stays finite

int64_t count_blocks(int64_t loss_count) { return (loss_count + BLOCK_LOSSES - 1) / BLOCK_LOSSES; }

GMMHM_INLINE FloatVector compute_odds_ratio(FloatVector log_odds) {
  return exp2(bit_cast<FloatVector>(bit_cast<UintVector>(log_odds) | 1u << 31));
}

// Calls body(v, x, valid_mask) for each vector v. valid_mask is 1, or 0 in padding lanes, which repeat a loss.
template <class Body>
GMMHM_INLINE void for_each_vector(const float* losses_ptr, int loss_count, Body body) {
  const int full_vector_count = loss_count / kLaneCount, remainder = loss_count % kLaneCount;
  for (int v = 0; v < full_vector_count; ++v) body(v, load(losses_ptr + v * kLaneCount), splat(1));
  if (remainder) {
    const IntVector valid_mask = make_lane_indices() < remainder;
    body(full_vector_count,
         valid_mask ? load(losses_ptr + full_vector_count * kLaneCount, remainder) : splat(losses_ptr[0]),
         valid_mask ? splat(1) : splat(0));
  }
}

// One loop per stage takes two thirds of the time of a fused loop, whose dependency chain is too long for out-of-order
// execution to overlap.
template <bool kComputeLikelihood>
SufficientStatistics<float> accumulate_block(const ScoreModel& model, const float* losses_ptr, int loss_count) {
  SufficientStatistics<FloatVector> sums{};
  for (; loss_count > 0; losses_ptr += BLOCK_VECTORS * kLaneCount, loss_count -= BLOCK_VECTORS * kLaneCount) {
    const int stage_size = std::min(loss_count, BLOCK_VECTORS * kLaneCount);
    FloatVector log_odds[BLOCK_VECTORS], odds_ratio[BLOCK_VECTORS], product = splat(1);
    for_each_vector(losses_ptr, stage_size, [&](int v, FloatVector x, FloatVector valid_mask) {
      const em::ScoreComparison<FloatVector> scores = em::compare_scores(model, x);
      log_odds[v] = scores.log_odds;
      sums.terms[em::kLogLikelihood] += scores.max_score * valid_mask;
    });
    for_each_vector(losses_ptr, stage_size,
                    [&](int v, FloatVector, FloatVector) { odds_ratio[v] = compute_odds_ratio(log_odds[v]); });
    for_each_vector(losses_ptr, stage_size, [&](int v, FloatVector x, FloatVector valid_mask) {
      em::accumulate_statistics(sums, model, x, em::compute_posteriors(log_odds[v], odds_ratio[v], valid_mask));
      product *= 1.0f + odds_ratio[v] * valid_mask;
    });
    sums.terms[em::kLogLikelihood] += log2(product);
  }
  SufficientStatistics<float> totals{};
  for (int t = 0; t < (kComputeLikelihood ? em::kTermCount : em::kLogLikelihood); ++t) {
    totals.terms[t] = reduce_add(sums.terms[t]);
  }
  return totals;
}

// The ThreadGroup of mixture.h: thread `thread_index` of the `team_size` threads that fit one group.
class CpuThreadGroup {
 public:
  // If team_size > 1, `block_sums_ptr` must hold two entries per block of the largest group.
  CpuThreadGroup(const KernelArguments& args, int thread_index = 0, int team_size = 1,
                 SufficientStatistics<float>* block_sums_ptr = nullptr)
      : args_(args), thread_index_(thread_index), team_size_(team_size), block_sums_ptr_(block_sums_ptr) {}

  const float* losses_ptr = nullptr;
  int64_t loss_count = 0;

  // Writes this thread's range of the posteriors to `output_ptr`, which may alias `group_losses_ptr`.
  void fit_and_store(int64_t group_index, const float* group_losses_ptr, int64_t group_size, float* output_ptr) {
    losses_ptr = group_losses_ptr;
    loss_count = group_size;
    const em::GroupFit fit = em::fit_group(*this, args_, group_index);
    if (thread_index_ == 0) em::store_fit(args_, group_index, fit);
    const int64_t end = std::min(loss_count, get_first_block(thread_index_ + 1) * BLOCK_LOSSES);
    for (int64_t i = get_first_block(thread_index_) * BLOCK_LOSSES; i < end; i += kLaneCount) {
      const int lane_count = std::min<int64_t>(kLaneCount, end - i);
      const FloatVector log_odds = em::compare_scores(fit.model, load(losses_ptr + i, lane_count)).log_odds;
      store(output_ptr + i, em::compute_posteriors(log_odds, compute_odds_ratio(log_odds)).values[0], lane_count);
    }
  }

  SufficientStatistics<float> run_e_step(const ScoreModel& model) {
    const int64_t block_count = count_blocks(loss_count);
    if (block_count == 1 && team_size_ == 1) return run_block_e_step(model, 0);
    // Double buffering: a fast thread must not overwrite sums that a slow thread is still reading.
    SufficientStatistics<float>* sums_ptr = nullptr;
    if (team_size_ > 1) {
      sums_ptr = block_sums_ptr_ + (buffer_index_ ^= 1) * count_blocks(args_.loss_count);
      for (int64_t block_index = get_first_block(thread_index_); block_index < get_first_block(thread_index_ + 1);
           ++block_index) {
        sums_ptr[block_index] = run_block_e_step(model, block_index);
      }
      wait_at_barrier(team_size_);
    }
    SufficientStatistics<double> double_sums{};
    for (int64_t block_index = 0; block_index < block_count; ++block_index) {
      const SufficientStatistics<float> partial =
          sums_ptr ? sums_ptr[block_index] : run_block_e_step(model, block_index);
      for (int t = 0; t < em::kTermCount; ++t) double_sums.terms[t] += partial.terms[t];
    }
    SufficientStatistics<float> totals;
    std::copy_n(double_sums.terms, em::kTermCount, totals.terms);
    return totals;
  }

 private:
  int64_t get_first_block(int thread_index) const { return count_blocks(loss_count) * thread_index / team_size_; }

  SufficientStatistics<float> run_block_e_step(const ScoreModel& model, int64_t block_index) const {
    const auto accumulate_function = args_.tol > 0 ? accumulate_block<true> : accumulate_block<false>;
    return accumulate_function(model, losses_ptr + block_index * BLOCK_LOSSES,
                               std::min(BLOCK_LOSSES, loss_count - block_index * BLOCK_LOSSES));
  }

  const KernelArguments& args_;
  const int thread_index_, team_size_;
  SufficientStatistics<float>* const block_sums_ptr_;
  int buffer_index_ = 0;
};

// Group g is the range [offsets[g], offsets[g + 1]) of `losses_ptr`, and its posteriors go to the same range of
// `output_ptr`.
void fit_groups(const KernelArguments& args, const float* losses_ptr, const std::vector<int32_t>& offsets,
                float* output_ptr, int thread_count) {
  const auto get_group_size = [&](int64_t group_index) { return offsets[group_index + 1] - offsets[group_index]; };
  const int64_t max_single_thread_size =
      std::max<int64_t>(2 * kMinLossesPerThread - 1, args.loss_count / (4 * thread_count));
  const int64_t groups_per_task = std::max<int64_t>(1, args.n_groups / (64 * int64_t(thread_count)));
  std::vector<SufficientStatistics<float>> block_sums(thread_count > 1 ? 2 * count_blocks(args.loss_count) : 0);
  std::atomic<int64_t> next_group{0};
  run_parallel(thread_count, [&](int thread_index, int team_size) {
    CpuThreadGroup all_threads(args, thread_index, team_size, block_sums.data()), single_thread(args);
    const auto fit_with = [&](CpuThreadGroup& thread_group, int64_t group_index) {
      thread_group.fit_and_store(group_index, losses_ptr + offsets[group_index], get_group_size(group_index),
                                 output_ptr + offsets[group_index]);
    };
    for (int64_t group_index = 0; group_index < args.n_groups; ++group_index) {
      if (get_group_size(group_index) > max_single_thread_size) fit_with(all_threads, group_index);
    }
    for (int64_t first_group;
         (first_group = next_group.fetch_add(groups_per_task, std::memory_order_relaxed)) < args.n_groups;) {
      for (int64_t group_index = first_group;
           group_index < std::min<int64_t>(first_group + groups_per_task, args.n_groups); ++group_index) {
        if (get_group_size(group_index) <= max_single_thread_size) fit_with(single_thread, group_index);
      }
    }
  });
}

// Splits [0, loss_count) into `partition_count` equal ranges and calls body(partition, begin, end) on each in parallel.
template <class Body>
void for_each_partition(int64_t loss_count, int partition_count, Body body) {
  parallel_for(partition_count, partition_count, [&](int64_t partition, int) {
    body(partition, loss_count * partition / partition_count, loss_count * (partition + 1) / partition_count);
  });
}

// Stable counting sort by group. Each loss's index in `sorted_ptr` is stored temporarily, as int32, in
// `clean_prob_ptr`.
void sort_by_group(const KernelArguments& args, float* sorted_ptr, std::vector<int32_t>& offsets, int thread_count) {
  const int partition_count = std::clamp(args.loss_count / args.n_groups, 1, thread_count);  // memory is O(N + G)
  const int64_t histogram_stride = args.n_groups + int64_t(32);  // padded against false sharing
  const uint64_t n_groups = args.n_groups;
  const int64_t* groups_ptr = args.groups_ptr;
  std::vector<int32_t> histograms(partition_count * histogram_stride);
  for_each_partition(args.loss_count, partition_count, [&](int partition, int64_t begin, int64_t end) {
    int32_t* histogram_ptr = &histograms[partition * histogram_stride];
    for (int64_t i = begin; i < end; ++i) ++histogram_ptr[std::min<uint64_t>(groups_ptr[i], n_groups)];
  });

  int32_t offset = 0;
  for (uint64_t group_index = 0; group_index <= n_groups; ++group_index) {
    offsets[group_index] = offset;
    for (int partition = 0; partition < partition_count; ++partition) {
      offset += std::exchange(histograms[partition * histogram_stride + group_index], offset);
    }
  }
  if (offsets[n_groups] != args.loss_count) {
    const int64_t invalid_id =
        *std::find_if(groups_ptr, groups_ptr + args.loss_count, [&](uint64_t g) { return g >= n_groups; });
    throw std::invalid_argument("groups must be from 0 to n_groups - 1 = " + std::to_string(n_groups - 1) + ", not " +
                                std::to_string(invalid_id));
  }

  for_each_partition(args.loss_count, partition_count, [&](int partition, int64_t begin, int64_t end) {
    int32_t* cursors_ptr = &histograms[partition * histogram_stride];
    for (int64_t i = begin; i < end; ++i) {
      const int32_t sorted_index = cursors_ptr[groups_ptr[i]]++;
      sorted_ptr[sorted_index] = args.losses_ptr[i];
      std::memcpy(args.clean_prob_ptr + i, &sorted_index, sizeof sorted_index);
    }
  });
}

void sort_and_fit_groups(const KernelArguments& args, int thread_count) {
  thread_count = std::clamp<int64_t>(args.loss_count / kMinLossesPerThread + args.n_groups / 16, 1, thread_count);
  std::vector<int32_t> offsets(args.n_groups + int64_t(1), args.loss_count);
  offsets[0] = 0;
  if (!args.groups_ptr) return fit_groups(args, args.losses_ptr, offsets, args.clean_prob_ptr, thread_count);

  const std::unique_ptr<float[]> sorted_losses(new float[args.loss_count]);
  sort_by_group(args, sorted_losses.get(), offsets, thread_count);
  fit_groups(args, sorted_losses.get(), offsets, sorted_losses.get(), thread_count);
  for_each_partition(args.loss_count, thread_count, [&](int, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      int32_t sorted_index;
      std::memcpy(&sorted_index, args.clean_prob_ptr + i, sizeof sorted_index);
      args.clean_prob_ptr[i] = sorted_losses[sorted_index];
    }
  });
}

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::em {

template <Isa>
void fit_loss_gmm(const KernelArguments& args, int thread_count) {
  GMMHM_ISA::sort_and_fit_groups(args, thread_count);
}

template void fit_loss_gmm<kIsa>(const KernelArguments&, int);

}  // namespace gmmhm::em
