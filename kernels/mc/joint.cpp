// joint_binary_cross_entropy, in one pass.
//
// With the loss l_s = Σ_c w_c · BCE(u_cs, y_c) of sample s, L = -ln mean_s e^-l_s, and
// ∂L/∂(u_cs / τ) = w_c · (σ(u_cs) - y_c) · e^-l_s / Σ_s e^-l_s.
#include "kernels/mc/joint.h"

#include "kernels/mc/coupled_link.h"

namespace gmmhm::GMMHM_ISA {
namespace {

// Two passes take 0.7 times as long as one at this many labels, and 1.4 times as long at 1,024, where many samples have
// weight.
constexpr int64_t kMinTwoPassLabels = 16384;

struct Buffers {
  const float *target_ptr, *weight_ptr;
  double reduction_scale;
  double* losses_ptr;  // [B]
  float* jacobian_ptr;
};

Label load_label(const KernelArguments& args, const Buffers& buffers, int64_t entry) {
  return Label::create(args.loc_ptr[entry], buffers.target_ptr[entry], buffers.weight_ptr[entry],
                       get_logit_scale(args));
}

bool uses_panel(const KernelArguments& args) { return args.rank >= MomentPanel::kMinRank; }

// Accumulator: the scalar Σ_s e^-l_s, and one array of the gradient's numerators.
class JointBinaryCrossEntropy : public CoupledLink {
 public:
  JointBinaryCrossEntropy(const KernelArguments& args, const WorkPartition& partition, const Buffers& buffers)
      : CoupledLink(args, partition, uses_panel(args)),
        buffers_(buffers),
        labels_(partition.rows_per_group * class_count_),
        log_likelihoods_(partition.tiles_per_block),
        compensations_(partition.tiles_per_block) {}

  void prepare_row(int slot, int64_t row) {
    for (int64_t c = 0; c < class_count_; ++c)
      labels_[slot * class_count_ + c] = load_label(args_, buffers_, row * class_count_ + c);
  }

  void accumulate_block(const NoiseGenerator& noise, const RowGroup& row_group) {
    draw_block_noise(noise);
    for (int slot = 0; slot < row_group.size; ++slot) {
      compute_log_likelihoods(labels_ + slot * class_count_, row_group.rows_ptr[slot]);
      const double shift = compute_sample_weights();
      FloatVector lane_sums{};
      for (int t = 0; t < tile_count_; ++t) lane_sums += sum_tile(sample_weights_[t]);
      const float total = reduce_add(lane_sums);
      const Accumulator accumulator = row_group.get_accumulator(slot);
      accumulator.get_scalar(0).add(shift, &total);
      // With many labels, most blocks have no weight beside the best sample so far.
      if (!buffers_.jacobian_ptr || shift < accumulator.get_scalar(0).shift + kUnderflowThresholdLog2) continue;
      accumulate_gradient(accumulator.get_array(0), shift,
                          [&](int t, int64_t, const Tile& gradient) { return gradient * sample_weights_[t]; });
    }
  }

  void finalise_row(int64_t row, const Accumulator& accumulator) const {
    const ScaledSums total = accumulator.get_scalar(0);
    double bits = -total.shift;
    for (int64_t c = 0; c < class_count_; ++c) {
      bits += load_label(args_, buffers_, row * class_count_ + c).compute_constant_loss();
    }
    buffers_.losses_ptr[row] =
        buffers_.reduction_scale * (bits * kLn2 - std::log(*total.values_ptr / args_.sample_count));
    if (!buffers_.jacobian_ptr) return;
    const ScaledSums gradient = accumulator.get_array(0);
    write_gradient(row, gradient,
                   buffers_.reduction_scale * exp2_difference(gradient.shift, total.shift) / *total.values_ptr,
                   buffers_.jacobian_ptr);
  }

 private:
  // Fills class_values_ with w · (σ(u) - y). A sample's base-2 log-likelihood, without the labels' first terms, is
  // log_likelihoods_ - compensations_.
  __attribute__((flatten)) void compute_log_likelihoods(const Label* labels_ptr, int64_t row) {
    std::fill_n(&log_likelihoods_[0], tile_count_, splat_tile(0));
    std::fill_n(&compensations_[0], tile_count_, splat_tile(0));
    for_each_logit_block([&](auto n, int64_t first_class, int first_tile, int end_tile) {
      const GaussianView gaussians = GaussianView::create_without_bias(args_, row * class_count_ + first_class);
      const NoiseView noise_view = get_noise_view(first_class);
      Tile* gradients_ptr = class_values_ + get_class_offset(first_class);
      for (int t = first_tile; t < end_tile; ++t) {
        const auto logit_noise = compute_logits<n>(gaussians, noise_view.slice_tiles(t));
        Tile term = splat_tile(0);
        for (int i = 0; i < n.value; ++i) {
          const Label label = labels_ptr[first_class + i];
          gradients_ptr[t * n + i] = label.evaluate(logit_noise[i], term);
        }
        add_compensated(log_likelihoods_[t], compensations_[t], term);
      }
    });
  }

  // Fills sample_weights_ with the likelihoods divided by 2^shift, and returns the shift.
  double compute_sample_weights() {
    const float maximum = mask_and_find_max(log_likelihoods_, valid_mask_ptr_, tile_count_);
    for (int t = 0; t < tile_count_; ++t) sample_weights_[t] = (log_likelihoods_[t] - maximum) - compensations_[t];
    return double(maximum) + exponentiate_from_max(sample_weights_, valid_mask_ptr_, tile_count_);
  }

  const Buffers buffers_;
  ScratchBuffer<Label> labels_;                          // [rows, C]
  ScratchBuffer<Tile> log_likelihoods_, compensations_;  // [tiles]
};

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::mc {

template <Isa>
void joint_binary_cross_entropy(const KernelArguments& args, const float* target_ptr, const float* weight_ptr,
                                Reduction reduction, float* loss_ptr, float* jacobian_ptr) {
  using namespace GMMHM_ISA;
  if (args.class_count >= kMinTwoPassLabels) {
    return run_two_pass_binary_loss(args, target_ptr, weight_ptr, reduction, loss_ptr, jacobian_ptr);
  }
  std::vector<double> losses(args.batch_size);
  const double reduction_scale = reduction == Reduction::mean ? 1.0 / args.batch_size : 1;
  const Buffers buffers{target_ptr, weight_ptr, reduction_scale, losses.data(), jacobian_ptr};
  const RowIndices rows = select_weighted_rows(args, weight_ptr);
  zero_skipped_rows(args, rows, jacobian_ptr, args.class_count * (2 + args.rank));
  run_op(args, rows, {1, jacobian_ptr ? 1 : 0, CoupledLink::get_gradient_size(args)},
         CoupledLink::choose_tiles_per_block(args, uses_panel(args)),
         [&](const WorkPartition& partition) { return JointBinaryCrossEntropy(args, partition, buffers); });
  write_row_losses(losses, reduction, loss_ptr);
}

template void joint_binary_cross_entropy<kIsa>(const KernelArguments&, const float*, const float*, Reduction, float*,
                                               float*);

}  // namespace gmmhm::mc
