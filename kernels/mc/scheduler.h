// Partitions an op's rows and samples among threads. The result is bit-identical for every partition.
//
// A row's samples are divided into splits, and splits into blocks, as a function of S, C and R only. Each split is
// accumulated from zero, and the splits are added in order. A task is whole rows if there are enough rows for all
// threads, otherwise a single split. Rows that share noise form a RowGroup, for which each block of noise is generated
// once.
//
// An op is a class, constructed once per thread by make_op(partition), with these methods:
//   void prepare_row(int slot, int64_t row)
//     initialises per-row state; `slot` is the row's index in its RowGroup
//   void accumulate_block(const NoiseGenerator&, const RowGroup&)
//     adds the current sample block to the group's accumulators
//   void finalise_row(int64_t row, const Accumulator&) const
//     writes the row's outputs
#pragma once

#include <numeric>
#include <vector>

#include "kernels/mc/accumulator.h"
#include "kernels/mc/noise.h"
#include "kernels/simd/threads.h"

namespace gmmhm::GMMHM_ISA {

using RowIndices = std::vector<int64_t>;

// The indices of the rows for which predicate(row) is true, in ascending order.
template <class Predicate>
RowIndices select_rows(const KernelArguments& args, Predicate predicate) {
  RowIndices rows;
  rows.reserve(args.batch_size);
  for (int64_t row = 0; row < args.batch_size; ++row) {
    if (predicate(row)) rows.push_back(row);
  }
  return rows;
}

// Zeroes the rows of `output_ptr` [B, row_size] that are not in `rows`. `output_ptr` may be null.
inline void zero_skipped_rows(const KernelArguments& args, const RowIndices& rows, float* output_ptr,
                              int64_t row_size) {
  if (!output_ptr) return;
  int64_t next_row = 0;
  for (const int64_t row : rows) {
    std::fill(output_ptr + next_row * row_size, output_ptr + row * row_size, 0.0f);
    next_row = row + 1;
  }
  std::fill(output_ptr + next_row * row_size, output_ptr + args.batch_size * row_size, 0.0f);
}

// Writes each row's weighted loss to `loss_ptr` [B], or their sum to the scalar `loss_ptr`.
inline void write_row_losses(const std::vector<double>& losses, mc::Reduction reduction, float* loss_ptr) {
  if (reduction == mc::Reduction::none) {
    std::copy(losses.begin(), losses.end(), loss_ptr);
  } else {
    *loss_ptr = std::accumulate(losses.begin(), losses.end(), 0.0);
  }
}

// The rows in which `weight_ptr` [B, C] has a nonzero entry, or all rows if it is null.
inline RowIndices select_weighted_rows(const KernelArguments& args, const float* weight_ptr) {
  return select_rows(args, [&](int64_t row) {
    return !weight_ptr || std::any_of(weight_ptr + row * args.class_count, weight_ptr + (row + 1) * args.class_count,
                                      [](float w) { return w != 0; });
  });
}

struct RowGroup {
  const int64_t* rows_ptr;
  int size;
  const AccumulatorLayout& layout;
  double* buffer_ptr;

  Accumulator get_accumulator(int slot) const { return {layout, buffer_ptr + slot * layout.count_doubles()}; }
  void clear() const {
    for (int slot = 0; slot < size; ++slot) get_accumulator(slot).clear();
  }
  void add(const RowGroup& other) const {
    for (int slot = 0; slot < size; ++slot) get_accumulator(slot).add(other.get_accumulator(slot));
  }
};

struct WorkPartition {
  static constexpr int64_t kMaxSplitCount = 64;             // also the maximum thread count for one row
  static constexpr int64_t kMinSamplesPerSplit = 512;       // amortises the reduction over splits
  static constexpr int64_t kMaxL1Doubles = 4096;            // a larger accumulator costs more to reduce
  static constexpr int64_t kMinTilesPerTask = 256;          // about 4 µs, which amortises scheduling
  static constexpr int64_t kMaxAccumulatorBytes = 8 << 20;  // for one RowGroup, and for all pending splits

  int tiles_per_block, rows_per_group, thread_count;
  int64_t tile_count, tiles_per_split, split_count, group_count;
  int64_t unsplit_group_count;  // each of these first groups runs on one thread
  int64_t groups_per_task;
  int64_t doubles_per_group;

  WorkPartition(const KernelArguments& args, int64_t row_count, const AccumulatorLayout& layout,
                int64_t preferred_tiles_per_block) {
    tile_count = ceil_div(args.sample_count, kSamplesPerTile);
    tiles_per_block = std::clamp<int64_t>(preferred_tiles_per_block, 1, tile_count);
    const int64_t min_samples_per_split =
        layout.count_doubles() > kMaxL1Doubles ? 2 * kMinSamplesPerSplit : kMinSamplesPerSplit;
    const int64_t min_tiles_per_split =
        std::max(min_samples_per_split / kSamplesPerTile, ceil_div(tile_count, kMaxSplitCount));
    tiles_per_split = ceil_div(min_tiles_per_split, tiles_per_block) * tiles_per_block;
    split_count = ceil_div(tile_count, tiles_per_split);

    const int64_t tiles_per_row = std::min(tile_count * (args.class_count + args.rank), kMinTilesPerTask << 20);
    thread_count = std::clamp<int64_t>(row_count * tiles_per_row / kMinTilesPerTask, 1,
                                       std::min<int64_t>(args.thread_count, row_count * split_count));
    rows_per_group = 1;
    if (args.shared_noise) {
      // Above 32 rows per group, noise generation is a small fraction of the time. Below 8 it is a large fraction, so
      // threads take splits instead of smaller groups.
      const int64_t max_rows_per_group =
          std::clamp<int64_t>(kMaxAccumulatorBytes / 8 / (layout.count_doubles() + 1), 1, 32);
      const int64_t balanced_rows_per_group =
          ceil_div(row_count, thread_count * ceil_div(row_count, thread_count * max_rows_per_group));
      rows_per_group = split_count > 1
                           ? std::max(balanced_rows_per_group, std::min({int64_t{8}, max_rows_per_group, row_count}))
                           : balanced_rows_per_group;
    }
    group_count = ceil_div(row_count, rows_per_group);
    const bool is_balanced = 8 * group_count >= 7 * ceil_div(group_count, thread_count) * thread_count;
    unsplit_group_count = is_balanced || split_count == 1 ? group_count : group_count / thread_count * thread_count;
    groups_per_task = ceil_div(kMinTilesPerTask, rows_per_group * tiles_per_row);
    doubles_per_group = ceil_div(rows_per_group * layout.count_doubles() + 1, 8) * 8;  // whole cache lines
  }
};

template <class Op>
class Worker {
 public:
  template <class MakeOp>
  Worker(const KernelArguments& args, const WorkPartition& partition, MakeOp make_op)
      : partition_(partition),
        op_(make_op(partition)),
        noise_(args, partition.tiles_per_block),
        buffer_(2 * partition.doubles_per_group) {}

  double* get_buffer() const { return buffer_; }

  void accumulate_all_splits(const RowGroup& total_sums) {
    const RowGroup split_sums{total_sums.rows_ptr, total_sums.size, total_sums.layout,
                              buffer_ + partition_.doubles_per_group};
    accumulate_split(total_sums, 0);
    for (int64_t split_index = 1; split_index < partition_.split_count; ++split_index) {
      accumulate_split(split_sums, split_index);
      total_sums.add(split_sums);
    }
  }

  // accumulate_split and finalise_group are not inlined, so rounding is identical at every call site.
  __attribute__((noinline)) void accumulate_split(const RowGroup& row_group, int64_t split_index) {
    if (row_group.rows_ptr != prepared_rows_ptr_) {
      prepared_rows_ptr_ = row_group.rows_ptr;
      noise_.select_row(row_group.rows_ptr[0]);
      for (int slot = 0; slot < row_group.size; ++slot) op_.prepare_row(slot, row_group.rows_ptr[slot]);
    }
    row_group.clear();
    const int64_t end = std::min(partition_.tile_count, (split_index + 1) * partition_.tiles_per_split);
    for (int64_t tile_index = split_index * partition_.tiles_per_split; tile_index < end;
         tile_index += partition_.tiles_per_block) {
      noise_.select_block(tile_index, partition_.tiles_per_block);
      op_.accumulate_block(noise_, row_group);
    }
  }

  __attribute__((noinline)) void finalise_group(const RowGroup& row_group) const {
    for (int slot = 0; slot < row_group.size; ++slot) {
      op_.finalise_row(row_group.rows_ptr[slot], row_group.get_accumulator(slot));
    }
  }

 private:
  const WorkPartition& partition_;
  Op op_;
  NoiseGenerator noise_;
  ScratchBuffer<double> buffer_;
  const int64_t* prepared_rows_ptr_ = nullptr;
};

template <class MakeOp>
void run_op(const KernelArguments& args, const RowIndices& rows, const AccumulatorLayout& layout,
            int64_t tiles_per_block, MakeOp make_op) {
  if (rows.empty()) return;
  const WorkPartition partition(args, rows.size(), layout, tiles_per_block);
  std::vector<Worker<decltype(make_op(partition))>> workers;
  workers.reserve(partition.thread_count);
  for (int thread_index = 0; thread_index < partition.thread_count; ++thread_index) {
    workers.emplace_back(args, partition, make_op);
  }
  const auto get_row_group = [&](int64_t group_index, double* buffer_ptr) {
    const int64_t first_row = group_index * partition.rows_per_group;
    return RowGroup{&rows[first_row], int(std::min<int64_t>(partition.rows_per_group, rows.size() - first_row)), layout,
                    buffer_ptr};
  };

  parallel_for(ceil_div(partition.unsplit_group_count, partition.groups_per_task), partition.thread_count,
               [&](int64_t task_index, int thread_index) {
                 const int64_t end =
                     std::min(partition.unsplit_group_count, (task_index + 1) * partition.groups_per_task);
                 for (int64_t group_index = task_index * partition.groups_per_task; group_index < end; ++group_index) {
                   const RowGroup row_group = get_row_group(group_index, workers[thread_index].get_buffer());
                   workers[thread_index].accumulate_all_splits(row_group);
                   workers[thread_index].finalise_group(row_group);
                 }
               });

  // The remaining groups' splits run in waves, which bounds the memory of `pending_sums`.
  const int64_t begin = partition.unsplit_group_count * partition.split_count;
  const int64_t end = partition.group_count * partition.split_count;
  if (begin == end) return;
  const int64_t splits_per_thread = std::max<int64_t>(
      1, WorkPartition::kMaxAccumulatorBytes / 8 / partition.doubles_per_group / partition.thread_count);
  const int64_t splits_per_wave = std::min(end - begin, splits_per_thread * partition.thread_count);
  const ScratchBuffer<double> pending_sums(splits_per_wave * partition.doubles_per_group);
  for (int64_t first_split = begin; first_split < end; first_split += splits_per_wave) {
    const int64_t wave_size = std::min(splits_per_wave, end - first_split);
    const auto get_pending_split = [&](int64_t i) {
      return get_row_group((first_split + i) / partition.split_count, pending_sums + i * partition.doubles_per_group);
    };
    parallel_for(wave_size, partition.thread_count, [&](int64_t i, int thread_index) {
      workers[thread_index].accumulate_split(get_pending_split(i), (first_split + i) % partition.split_count);
    });
    [[maybe_unused]] const ScopedFlushDenormals flush_denormals;
    for (int64_t i = 0; i < wave_size; ++i) {
      const RowGroup total_sums = get_row_group((first_split + i) / partition.split_count, workers[0].get_buffer());
      const int64_t split_index = (first_split + i) % partition.split_count;
      if (split_index == 0) total_sums.clear();
      total_sums.add(get_pending_split(i));
      if (split_index == partition.split_count - 1) workers[0].finalise_group(total_sums);
    }
  }
}

}  // namespace gmmhm::GMMHM_ISA
