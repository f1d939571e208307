// Bindings of kernels/mc.
#include "kernels/mc/monte_carlo.h"

#include <cmath>

#include "csrc/buffers.h"

namespace gmmhm {
namespace {

using mc::KernelArguments;
using mc::Reduction;

// The attribute names of the `arguments` parameter, interned once: creating a str per lookup would slow small calls.
struct FieldNames {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  py::handle loc = intern("loc"), diag = intern("diag"), factors = intern("factors"), seed = intern("seed");
  py::handle row_ids = intern("row_ids"), temperature = intern("temperature"), samples = intern("samples");
  py::handle sobol = intern("sobol"), shared_noise = intern("shared_noise"), distribution = intern("distribution");
};

mc::Distribution parse_distribution(const std::string& name) {
  if (name == "normal") return mc::Distribution::normal;
  if (name == "logistic") return mc::Distribution::logistic;
  if (name == "gumbel") return mc::Distribution::gumbel;
  if (name == "none") return mc::Distribution::none;
  throw py::value_error("distribution must be one of normal, logistic, gumbel, none, not " + name);
}

// `arguments` is the NamedTuple of backends/interface.py, read by field name. It owns the tensors during the call.
KernelArguments read_arguments(const py::tuple& arguments, const FieldNames& names, py::handle sobol_directions,
                               int thread_count) {
  const py::object factors = arguments.attr(names.factors);
  const BufferView factors_view(factors, "factors");
  KernelArguments args{};
  const int64_t batch_size = args.batch_size = factors_view.get_extent(3, 0);
  const int64_t class_count = args.class_count = factors_view.get_extent(3, 1);
  args.rank = factors_view.get_extent(3, 2);
  if (batch_size < 1 || class_count < 1) throw py::value_error("factors must have at least one row and one class");
  args.loc_ptr = get_buffer<const float>(arguments.attr(names.loc), "loc", {batch_size, class_count});
  args.diag_ptr = get_buffer<const float>(arguments.attr(names.diag), "diag", {batch_size, class_count});
  args.factors_ptr = factors_view.get_data<const float>({batch_size, class_count, args.rank});
  args.seed = *get_buffer<const int64_t>(arguments.attr(names.seed), "seed", {});
  args.row_ids_ptr = get_optional_buffer<const int64_t>(arguments.attr(names.row_ids), "row_ids", {batch_size});
  args.temperature = arguments.attr(names.temperature).cast<double>();
  if (!(args.temperature > 0 && std::isfinite(args.temperature))) {
    throw py::value_error(py::str("temperature must be positive and finite, not {}").format(args.temperature));
  }
  args.sample_count = arguments.attr(names.samples).cast<int64_t>();
  if (args.sample_count < 1 || args.sample_count > mc::kMaxSamples) {
    throw py::value_error(py::str("samples must be from 1 to {}, not {}").format(mc::kMaxSamples, args.sample_count));
  }
  args.distribution = parse_distribution(arguments.attr(names.distribution).cast<std::string>());
  if (arguments.attr(names.sobol).cast<bool>()) {
    const BufferView directions_view(sobol_directions, "sobol_directions");
    const int64_t channel_count = std::max(directions_view.get_extent(2, 0), args.count_channels());
    args.sobol_directions_ptr = directions_view.get_data<const int32_t>({channel_count, mc::kSobolBits});
  }
  args.shared_noise = arguments.attr(names.shared_noise).cast<bool>();
  args.thread_count = validate_thread_count(thread_count);
  return args;
}

Reduction parse_reduction(const std::string& name) {
  if (name == "mean") return Reduction::mean;
  if (name == "sum") return Reduction::sum;
  if (name == "none") return Reduction::none;
  throw py::value_error("reduction must be one of mean, sum, none, not " + name);
}

// A buffer of shape [B, C].
template <class T>
T* get_entry_buffer(const KernelArguments& args, py::handle object, const char* name) {
  return get_buffer<T>(object, name, {args.batch_size, args.class_count});
}

float* get_optional_jacobian(const KernelArguments& args, py::handle object) {
  return get_optional_buffer<float>(object, "jacobian", {args.batch_size, args.class_count, 2 + args.rank});
}

// A buffer of shape [B] for Reduction::none, and otherwise a scalar.
float* get_row_loss_buffer(const KernelArguments& args, py::handle loss, Reduction reduction) {
  return reduction == Reduction::none ? get_buffer<float>(loss, "loss", {args.batch_size})
                                      : get_buffer<float>(loss, "loss", {});
}

template <class Kernel>
void launch_kernel(Kernel kernel) {
  const py::gil_scoped_release release_gil;
  dispatch_isa(kernel);
}

void log_softmax(const KernelArguments& args, py::handle active, py::handle log_probs, py::handle residual) {
  const bool* active_ptr = get_optional_buffer<const bool>(active, "active", {args.batch_size});
  float* log_probs_ptr = get_entry_buffer<float>(args, log_probs, "log_probs");
  float* residual_ptr = get_entry_buffer<float>(args, residual, "residual");
  launch_kernel([&](auto isa) { mc::log_softmax<isa>(args, active_ptr, log_probs_ptr, residual_ptr); });
}

void log_softmax_backward(const KernelArguments& args, py::handle active, py::handle log_probs, py::handle residual,
                          py::handle upstream, py::handle jacobian) {
  const bool* active_ptr = get_optional_buffer<const bool>(active, "active", {args.batch_size});
  const float* log_probs_ptr = get_entry_buffer<const float>(args, log_probs, "log_probs");
  const float* residual_ptr = get_entry_buffer<const float>(args, residual, "residual");
  const float* upstream_ptr = get_entry_buffer<const float>(args, upstream, "upstream");
  float* jacobian_ptr = get_buffer<float>(jacobian, "jacobian", {args.batch_size, args.class_count, 2 + args.rank});
  launch_kernel([&](auto isa) {
    mc::log_softmax_backward<isa>(args, active_ptr, log_probs_ptr, residual_ptr, upstream_ptr, jacobian_ptr);
  });
}

void cross_entropy(const KernelArguments& args, py::handle target, py::handle weight, int64_t ignore_index,
                   const std::string& reduction_name, py::handle loss, py::handle jacobian) {
  const Reduction reduction = parse_reduction(reduction_name);
  const int64_t* target_ptr = get_buffer<const int64_t>(target, "target", {args.batch_size});
  const float* weight_ptr = get_optional_buffer<const float>(weight, "weight", {args.class_count});
  float* loss_ptr = get_row_loss_buffer(args, loss, reduction);
  float* jacobian_ptr = get_optional_jacobian(args, jacobian);
  launch_kernel([&](auto isa) {
    mc::cross_entropy<isa>(args, target_ptr, weight_ptr, ignore_index, reduction, loss_ptr, jacobian_ptr);
  });
}

void sigmoid_logits(const KernelArguments& args, py::handle logits, py::handle jacobian) {
  float* logits_ptr = get_entry_buffer<float>(args, logits, "logits");
  float* jacobian_ptr = get_optional_jacobian(args, jacobian);
  launch_kernel([&](auto isa) { mc::sigmoid_logits<isa>(args, logits_ptr, jacobian_ptr); });
}

void binary_cross_entropy(const KernelArguments& args, py::handle target, py::handle weight,
                          const std::string& reduction_name, py::handle loss, py::handle jacobian) {
  const Reduction reduction = parse_reduction(reduction_name);
  const float* target_ptr = get_entry_buffer<const float>(args, target, "target");
  const float* weight_ptr = weight.is_none() ? nullptr : get_entry_buffer<const float>(args, weight, "weight");
  validate_binary_targets(target_ptr, weight_ptr, args.batch_size * args.class_count);
  float* loss_ptr =
      reduction == Reduction::none ? get_entry_buffer<float>(args, loss, "loss") : get_buffer<float>(loss, "loss", {});
  float* jacobian_ptr = get_optional_jacobian(args, jacobian);
  launch_kernel([&](auto isa) {
    mc::binary_cross_entropy<isa>(args, target_ptr, weight_ptr, reduction, loss_ptr, jacobian_ptr);
  });
}

void joint_binary_cross_entropy(const KernelArguments& args, py::handle target, py::handle weight,
                                const std::string& reduction_name, py::handle loss, py::handle jacobian) {
  const Reduction reduction = parse_reduction(reduction_name);
  const float* target_ptr = get_entry_buffer<const float>(args, target, "target");
  const float* weight_ptr = get_entry_buffer<const float>(args, weight, "weight");
  validate_binary_targets(target_ptr, weight_ptr, args.batch_size * args.class_count);
  float* loss_ptr = get_row_loss_buffer(args, loss, reduction);
  float* jacobian_ptr = get_optional_jacobian(args, jacobian);
  launch_kernel([&](auto isa) {
    mc::joint_binary_cross_entropy<isa>(args, target_ptr, weight_ptr, reduction, loss_ptr, jacobian_ptr);
  });
}

void joint_cross_entropy(const KernelArguments& args, py::handle masses, const std::string& reduction_name,
                         py::handle loss, py::handle jacobian) {
  const Reduction reduction = parse_reduction(reduction_name);
  const BufferView masses_view(masses, "masses");
  const int64_t class_count = masses_view.get_extent(3, 2);
  if (class_count < 1 || args.class_count % class_count) {
    throw py::value_error(
        py::str("masses.shape[2]={} must divide loc.shape[1]={}").format(class_count, args.class_count));
  }
  const float* masses_ptr =
      masses_view.get_data<const float>({args.batch_size, args.class_count / class_count, class_count});
  float* loss_ptr = get_row_loss_buffer(args, loss, reduction);
  float* jacobian_ptr = get_optional_jacobian(args, jacobian);
  launch_kernel([&](auto isa) {
    mc::joint_cross_entropy<isa>(args, masses_ptr, class_count, reduction, loss_ptr, jacobian_ptr);
  });
}

void softmax_variance(const KernelArguments& args, py::handle variance) {
  float* variance_ptr = get_entry_buffer<float>(args, variance, "variance");
  launch_kernel([&](auto isa) { mc::softmax_variance<isa>(args, variance_ptr); });
}

void sigmoid_variance(const KernelArguments& args, py::handle variance) {
  float* variance_ptr = get_entry_buffer<float>(args, variance, "variance");
  launch_kernel([&](auto isa) { mc::sigmoid_variance<isa>(args, variance_ptr); });
}

void draw_noise(const KernelArguments& args, py::handle noise) {
  float* noise_ptr =
      get_optional_buffer<float>(noise, "noise", {args.batch_size, args.rank + args.class_count, args.sample_count});
  launch_kernel([&](auto isa) { mc::draw_noise<isa>(args, noise_ptr); });
}

void apply_jacobian(py::handle jacobian, py::handle upstream, py::handle grad_loc, py::handle grad_diag,
                    py::handle grad_factors, int thread_count) {
  const BufferView grad_factors_view(grad_factors, "grad_factors"), upstream_view(upstream, "upstream");
  const int64_t batch_size = grad_factors_view.get_extent(3, 0), class_count = grad_factors_view.get_extent(3, 1);
  const int64_t rank = grad_factors_view.get_extent(3, 2), entry_count = batch_size * class_count;
  const float* jacobian_ptr = get_buffer<const float>(jacobian, "jacobian", {batch_size, class_count, 2 + rank});
  const int upstream_ndim = upstream_view.get_ndim();
  const float* upstream_ptr = upstream_ndim == 0   ? upstream_view.get_data<const float>({})
                              : upstream_ndim == 1 ? upstream_view.get_data<const float>({batch_size})
                                                   : upstream_view.get_data<const float>({batch_size, class_count});
  float* grad_loc_ptr = get_buffer<float>(grad_loc, "grad_loc", {batch_size, class_count});
  float* grad_diag_ptr = get_buffer<float>(grad_diag, "grad_diag", {batch_size, class_count});
  float* grad_factors_ptr = grad_factors_view.get_data<float>({batch_size, class_count, rank});
  const int64_t entries_per_upstream = upstream_ndim == 0 ? entry_count : upstream_ndim == 1 ? class_count : 1;
  validate_thread_count(thread_count);
  if (entry_count == 0) return;
  const py::gil_scoped_release release_gil;
  mc::apply_jacobian(jacobian_ptr, upstream_ptr, entry_count, entries_per_upstream, rank, thread_count, grad_loc_ptr,
                     grad_diag_ptr, grad_factors_ptr);
}

// Defines the Python function name(arguments, sobol_directions, thread_count, parameter_names…).
template <class... Parameters, class... ParameterNames>
void define_sampling_op(py::module_& module, const char* name, void (*op)(const KernelArguments&, Parameters...),
                        ParameterNames... parameter_names) {
  const auto call_op = [op, names = FieldNames{}](const py::tuple& arguments, py::handle sobol_directions,
                                                  int thread_count, Parameters... parameters) {
    op(read_arguments(arguments, names, sobol_directions, thread_count), parameters...);
  };
  module.def(name, call_op, "arguments"_a, "sobol_directions"_a, "thread_count"_a, parameter_names...);
}

}  // namespace

void bind_monte_carlo(py::module_& module) {
  define_sampling_op(module, "log_softmax", log_softmax, "active"_a, "log_probs"_a, "residual"_a);
  define_sampling_op(module, "log_softmax_backward", log_softmax_backward, "active"_a, "log_probs"_a, "residual"_a,
                     "upstream"_a, "jacobian"_a);
  define_sampling_op(module, "cross_entropy", cross_entropy, "target"_a, "weight"_a, "ignore_index"_a, "reduction"_a,
                     "loss"_a, "jacobian"_a);
  define_sampling_op(module, "sigmoid_logits", sigmoid_logits, "logits"_a, "jacobian"_a);
  define_sampling_op(module, "binary_cross_entropy", binary_cross_entropy, "target"_a, "weight"_a, "reduction"_a,
                     "loss"_a, "jacobian"_a);
  define_sampling_op(module, "joint_binary_cross_entropy", joint_binary_cross_entropy, "target"_a, "weight"_a,
                     "reduction"_a, "loss"_a, "jacobian"_a);
  define_sampling_op(module, "joint_cross_entropy", joint_cross_entropy, "masses"_a, "reduction"_a, "loss"_a,
                     "jacobian"_a);
  define_sampling_op(module, "softmax_variance", softmax_variance, "variance"_a);
  define_sampling_op(module, "sigmoid_variance", sigmoid_variance, "variance"_a);
  define_sampling_op(module, "draw_noise", draw_noise, "noise"_a);
  module.def("apply_jacobian", apply_jacobian, "jacobian"_a, "upstream"_a, "grad_loc"_a, "grad_diag"_a,
             "grad_factors"_a, "thread_count"_a);
}

}  // namespace gmmhm
