// The joint losses over many positions, such as an image's pixels, in two passes that hold no sampled logits.
//
// The first pass sums each sample's log-likelihood over the positions. Their softmax over the samples gives each
// sample's weight in the gradient. With many positions few samples have any weight, and the second pass evaluates only
// those. A task is one split of a row's positions. The splits depend on the shape only, and are added in order.
#include "kernels/mc/joint_links.h"
#include "kernels/mc/scheduler.h"

namespace gmmhm::GMMHM_ISA {
namespace {

constexpr int64_t kMinChunkEntries = 16;      // a chunk's logits stay in the L1 cache
constexpr int64_t kMinSplitEntries = 1024;    // amortises drawing the low-rank noise in every split
constexpr int64_t kMaxPartialSums = 1 << 20;  // doubles for one wave of rows
constexpr int kMomentRows = 8;                // independent sums that hide the latency of a multiply-add

struct EntryRange {
  int64_t row, begin, end;
};

// One thread's state. Arrays over samples are in the memory order of the tiles.
template <class Link>
class PositionWorker {
 public:
  PositionWorker(const KernelArguments& args, Link link)
      : args_(args),
        link_(std::move(link)),
        tile_count_(ceil_div(args.sample_count, kSamplesPerTile)),
        tiles_per_block_(std::min<int64_t>(tile_count_, 256 / kSamplesPerTile)),
        chunk_size_(ceil_div(kMinChunkEntries, link_.class_count) * link_.class_count),
        moment_vector_count_(ceil_div(2 + args.rank, kLaneCount)),
        noise_(args, tiles_per_block_),
        low_rank_noise_(tiles_per_block_ * args.rank),
        diag_noise_(tiles_per_block_ * chunk_size_),
        values_((chunk_size_ + kMomentRows) * tiles_per_block_),
        totals_(tiles_per_block_),
        compensations_(tiles_per_block_),
        sample_weights_(tiles_per_block_),
        weighted_noise_(tiles_per_block_ * kSamplesPerTile * moment_vector_count_),
        moments_(kMomentRows * moment_vector_count_) {
    std::fill_n(&diag_noise_[0], tiles_per_block_ * chunk_size_, splat_tile(0));
    std::fill_n(&values_[0], (chunk_size_ + kMomentRows) * tiles_per_block_, splat_tile(0));
  }

  // Writes each sample's base-2 log-likelihood, or -inf for padding, and returns the constant loss that they omit.
  __attribute__((noinline, flatten)) double sum_log_likelihoods(const EntryRange& range, double* output_ptr) {
    double constant_loss = 0;
    for (int64_t first_tile = 0; first_tile < tile_count_; first_tile += tiles_per_block_) {
      const int tile_count = draw_low_rank_noise(range.row, first_tile, tiles_per_block_);
      std::fill_n(&totals_[0], tile_count, splat_tile(0));
      std::fill_n(&compensations_[0], tile_count, splat_tile(0));
      constant_loss = 0;
      for (int64_t first = range.begin; first < range.end; first += chunk_size_) {
        constant_loss += evaluate_chunk<false>(range.row, first, std::min(chunk_size_, range.end - first), tile_count);
      }
      for (int s = 0; s < tile_count * kSamplesPerTile; ++s) {
        const double total = double(get_floats(totals_)[s]) - get_floats(compensations_)[s];
        *output_ptr++ = get_floats(noise_.get_valid_mask())[s] ? total : -kInfinity;
      }
    }
    return constant_loss;
  }

  // Writes factor · Σ_s weight_s · derivative · (1, ε_c, ε_R). The largest weight is 1.
  __attribute__((noinline, flatten)) void write_gradients(const EntryRange& range, const double* weights_ptr,
                                                          double factor, float* jacobian_ptr) {
    const int64_t width = 2 + args_.rank;
    float* row_ptr = jacobian_ptr + range.row * args_.class_count * width;
    std::fill(row_ptr + range.begin * width, row_ptr + range.end * width, 0.0f);
    // Diagonal noise is drawn for whole blocks, so single tiles skip the most.
    const int block_size = args_.has_diag_noise() ? 1 : tiles_per_block_;
    for (int64_t first_tile = 0; first_tile < tile_count_; first_tile += block_size) {
      const double* block_ptr = weights_ptr + first_tile * kSamplesPerTile;
      const int64_t block_samples = std::min<int64_t>(block_size, tile_count_ - first_tile) * kSamplesPerTile;
      if (std::all_of(block_ptr, block_ptr + block_samples, is_negligible)) continue;
      draw_low_rank_noise(range.row, first_tile, block_size);
      const int sample_count = compact_samples(block_ptr, block_samples, factor);
      for (int64_t first = range.begin; first < range.end; first += chunk_size_) {
        const int64_t size = std::min(chunk_size_, range.end - first);
        evaluate_chunk<true>(range.row, first, size, ceil_div(sample_count, kSamplesPerTile));
        add_moments(size, sample_count, row_ptr + first * width);
      }
    }
  }

 private:
  static bool is_negligible(double weight) { return weight < kUnderflowThreshold; }  // false for NaN
  static const float* get_floats(const Tile* tiles_ptr) { return reinterpret_cast<const float*>(tiles_ptr); }
  static float& get_sample(Tile& tile, int s) { return reinterpret_cast<float*>(&tile)[s % kSamplesPerTile]; }

  // Returns the number of tiles.
  int draw_low_rank_noise(int64_t row, int64_t first_tile, int max_tile_count) {
    if (row != selected_row_) noise_.select_row(selected_row_ = row);
    noise_.select_block(first_tile, max_tile_count);
    noise_.draw(0, args_.rank, low_rank_noise_);
    return noise_.get_tile_count();
  }

  // Moves the low-rank noise of the samples that have weight to the first lanes, and returns their count. With diagonal
  // noise every sample stays in its lane. Fills sample_weights_ and weighted_noise_, in the units of `write_jacobian`.
  int compact_samples(const double* weights_ptr, int block_samples, double factor) {
    const int64_t rank = args_.rank;
    int count = 0;
    for (int s = 0; s < block_samples; ++s) {
      if (is_negligible(weights_ptr[s]) && !args_.has_diag_noise()) continue;
      FloatVector* vectors_ptr = weighted_noise_ + count * moment_vector_count_;
      std::fill_n(vectors_ptr, moment_vector_count_, FloatVector{});
      float* moments_ptr = reinterpret_cast<float*>(vectors_ptr);
      const float weight = get_sample(sample_weights_[count / kSamplesPerTile], count) = weights_ptr[s] * factor * kLn2;
      moments_ptr[0] = weights_ptr[s] * factor / args_.temperature;
      for (int64_t r = 0; r < rank; ++r) {
        const float draw = get_sample(low_rank_noise_[s / kSamplesPerTile * rank + r], s);
        get_sample(low_rank_noise_[count / kSamplesPerTile * rank + r], count) = draw;
        moments_ptr[2 + r] = weight * draw;
      }
      ++count;
    }
    return count;
  }

  // Applies the link to `size` entries, from entry `first` of the row, and returns their constant loss. The results are
  // the derivatives in values_ with kGradient, and otherwise added to totals_.
  template <bool kGradient>
  GMMHM_INLINE double evaluate_chunk(int64_t row, int64_t first, int64_t size, const int tile_count) {
    const int64_t rank = args_.rank, first_entry = row * args_.class_count + first;
    if (args_.has_diag_noise()) noise_.draw(rank + first, size, diag_noise_);
    const NoiseView noise_view{low_rank_noise_, diag_noise_, rank, size};
    Tile *const values_ptr = values_, *const totals_ptr = totals_, *const compensations_ptr = compensations_;
    for_each_class_block(size, [&](auto n, int64_t offset) {
      const GaussianView gaussians = GaussianView::create_without_bias(args_, first_entry + offset);
      for (int t = 0; t < tile_count; ++t) {
        const auto logit_noise = compute_logits<n>(gaussians, noise_view.slice_classes(offset).slice_tiles(t));
        GMMHM_UNROLL
        for (int i = 0; i < n.value; ++i) values_ptr[(offset + i) * tile_count + t] = logit_noise[i];
      }
    });
    double constant_loss = 0;
    for (int64_t offset = 0; offset < size; offset += link_.class_count) {
      constant_loss += link_.load_position(first_entry + offset);
      for (int t = 0; t < tile_count; ++t) {
        const Tile term = link_.template evaluate<kGradient>(values_ptr + offset * tile_count + t, tile_count);
        if (!kGradient) add_compensated(totals_ptr[t], compensations_ptr[t], term);
      }
    }
    return constant_loss;
  }

  // Adds values_ [size, samples] times weighted_noise_ [samples, 2 + R] to `output_ptr`. The lanes are moments.
  GMMHM_INLINE void add_moments(int64_t size, int sample_count, float* output_ptr) {
    const int64_t width = 2 + args_.rank, stride = ceil_div(sample_count, kSamplesPerTile) * kSamplesPerTile;
    for (int64_t first = 0; first < size; first += kMomentRows) {
      const float* derivatives_ptr = get_floats(values_) + first * stride;
      for (int64_t j = 0; j < moment_vector_count_; ++j) {
        FloatVector sums[kMomentRows] = {};
        for (int s = 0; s < sample_count; ++s) {
          const FloatVector noise = weighted_noise_[s * moment_vector_count_ + j];
          GMMHM_UNROLL
          for (int i = 0; i < kMomentRows; ++i) sums[i] += noise * derivatives_ptr[i * stride + s];
        }
        GMMHM_UNROLL
        for (int i = 0; i < kMomentRows; ++i) moments_[i * moment_vector_count_ + j] = sums[i];
      }
      for (int64_t i = 0; i < std::min<int64_t>(kMomentRows, size - first); ++i) {
        float* __restrict entry_ptr = output_ptr + (first + i) * width;
        const float* moments_ptr = reinterpret_cast<const float*>(moments_ + i * moment_vector_count_);
        for (int64_t k = 0; k < width; ++k) entry_ptr[k] += moments_ptr[k];
      }
    }
    for (int64_t i = 0; args_.has_diag_noise() && i < size; ++i) {  // the block is one tile
      output_ptr[i * width + 1] +=
          reduce_add(dot_tiles(values_[i] * sample_weights_[0], diag_noise_[i], FloatVector{}));
    }
  }

  const KernelArguments& args_;
  Link link_;
  const int64_t tile_count_, tiles_per_block_, chunk_size_, moment_vector_count_;
  NoiseGenerator noise_;
  ScratchBuffer<Tile> low_rank_noise_, diag_noise_;              // [tiles, R], [tiles, chunk]
  ScratchBuffer<Tile> values_;                                   // [chunk + padding, tiles]
  ScratchBuffer<Tile> totals_, compensations_, sample_weights_;  // [tiles]
  ScratchBuffer<FloatVector> weighted_noise_, moments_;          // [samples or kMomentRows, moment_vector_count_]
  int64_t selected_row_ = -1;
};

// Adds the splits of `sums_ptr` [split_count, stride], whose last column is the constant loss, and replaces the first
// split by the samples' weights. Returns the row's loss, and stores the sum of the weights.
double compute_sample_weights(const KernelArguments& args, double* sums_ptr, int64_t split_count, int64_t stride,
                              double& total_weight) {
  for (int64_t split = 1; split < split_count; ++split) {
    for (int64_t s = 0; s < stride; ++s) sums_ptr[s] += sums_ptr[split * stride + s];
  }
  const double maximum = *std::max_element(sums_ptr, sums_ptr + stride - 1);
  total_weight = 0;
  for (int64_t s = 0; s < stride - 1; ++s) total_weight += sums_ptr[s] = std::exp2(sums_ptr[s] - maximum);
  return (sums_ptr[stride - 1] - maximum) * kLn2 - std::log(total_weight / args.sample_count);
}

// Rows in which `weight_ptr` is all 0 are skipped.
template <class MakeLink>
void run_two_passes(const KernelArguments& args, const float* weight_ptr, int64_t class_count, MakeLink make_link,
                    mc::Reduction reduction, float* loss_ptr, float* jacobian_ptr) {
  const RowIndices rows = select_weighted_rows(args, weight_ptr);
  zero_skipped_rows(args, rows, jacobian_ptr, args.class_count * (2 + args.rank));
  const int64_t row_count = rows.size(), entry_count = args.class_count;
  const int64_t min_split_size = std::max(kMinSplitEntries, ceil_div(entry_count, WorkPartition::kMaxSplitCount));
  const int64_t split_size = ceil_div(min_split_size, class_count) * class_count;
  const int64_t split_count = ceil_div(entry_count, split_size);
  const int64_t stride = ceil_div(args.sample_count, kSamplesPerTile) * kSamplesPerTile + 1;
  const int thread_count = std::clamp<int64_t>(row_count * split_count, 1, args.thread_count);
  const int64_t rows_per_wave =
      std::min(row_count, std::max(kMaxPartialSums / (split_count * stride), ceil_div(thread_count, split_count)));
  const double reduction_scale = reduction == mc::Reduction::mean ? 1.0 / args.batch_size : 1;

  std::vector<PositionWorker<decltype(make_link())>> workers;
  workers.reserve(thread_count);
  for (int i = 0; i < thread_count; ++i) workers.emplace_back(args, make_link());
  const ScratchBuffer<double> sums(rows_per_wave * split_count * stride), total_weights(rows_per_wave);
  std::vector<double> losses(args.batch_size);
  for (int64_t first_row = 0; first_row < row_count; first_row += rows_per_wave) {
    const int64_t wave_size = std::min(rows_per_wave, row_count - first_row);
    const auto get_range = [&](int64_t task) {
      const int64_t begin = task % split_count * split_size;
      return EntryRange{rows[first_row + task / split_count], begin, std::min(begin + split_size, entry_count)};
    };
    parallel_for(wave_size * split_count, thread_count, [&](int64_t task, int thread_index) {
      double* sums_ptr = sums + task * stride;
      sums_ptr[stride - 1] = workers[thread_index].sum_log_likelihoods(get_range(task), sums_ptr);
    });
    parallel_for(wave_size, thread_count, [&](int64_t i, int) {
      losses[rows[first_row + i]] = reduction_scale * compute_sample_weights(args, sums + i * split_count * stride,
                                                                             split_count, stride, total_weights[i]);
    });
    if (!jacobian_ptr) continue;
    parallel_for(wave_size * split_count, thread_count, [&](int64_t task, int thread_index) {
      const int64_t i = task / split_count;
      workers[thread_index].write_gradients(get_range(task), sums + i * split_count * stride,
                                            reduction_scale / total_weights[i], jacobian_ptr);
    });
  }
  write_row_losses(losses, reduction, loss_ptr);
}

}  // namespace

void run_two_pass_binary_loss(const KernelArguments& args, const float* target_ptr, const float* weight_ptr,
                              mc::Reduction reduction, float* loss_ptr, float* jacobian_ptr) {
  const auto make_link = [&] { return SigmoidLink(args, target_ptr, weight_ptr); };
  run_two_passes(args, weight_ptr, 1, make_link, reduction, loss_ptr, jacobian_ptr);
}

}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::mc {

template <Isa>
void joint_cross_entropy(const KernelArguments& args, const float* masses_ptr, int64_t classes_per_position,
                         Reduction reduction, float* loss_ptr, float* jacobian_ptr) {
  using namespace GMMHM_ISA;
  const auto make_link = [&] { return SoftmaxLink(args, masses_ptr, classes_per_position); };
  run_two_passes(args, masses_ptr, classes_per_position, make_link, reduction, loss_ptr, jacobian_ptr);
}

template void joint_cross_entropy<kIsa>(const KernelArguments&, const float*, int64_t, Reduction, float*, float*);

}  // namespace gmmhm::mc
