// Bindings of kernels/em. The parameters are named after the fields of em::KernelArguments.
#include "csrc/buffers.h"
#include "kernels/em/fit_loss_gmm.h"

namespace gmmhm {
namespace {

void fit_loss_gmm(py::handle losses, py::handle groups, py::handle init, int32_t max_iter, float tol, float reg_covar,
                  py::handle weights, py::handle means, py::handle variances, py::handle clean_prob, py::handle n_iter,
                  py::handle status, int thread_count) {
  const BufferView losses_view(losses, "losses"), status_view(status, "status");
  const int64_t loss_count = losses_view.get_extent(1, 0), n_groups = status_view.get_extent(1, 0);
  if (loss_count > INT32_MAX || n_groups < 1 || n_groups > INT32_MAX) {
    throw py::value_error(py::str("len(losses)={} must be below 2**31, and len(status)={} from 1 to 2**31 - 1")
                              .format(loss_count, n_groups));
  }
  const em::KernelArguments args{losses_view.get_data<const float>({loss_count}),
                                 get_optional_buffer<const int64_t>(groups, "groups", {loss_count}),
                                 get_optional_buffer<const float>(init, "init", {3, n_groups, 2}),
                                 int32_t(loss_count),
                                 int32_t(n_groups),
                                 max_iter,
                                 tol,
                                 reg_covar,
                                 get_buffer<float>(weights, "weights", {n_groups, 2}),
                                 get_buffer<float>(means, "means", {n_groups, 2}),
                                 get_buffer<float>(variances, "variances", {n_groups, 2}),
                                 get_buffer<float>(clean_prob, "clean_prob", {loss_count}),
                                 get_buffer<int32_t>(n_iter, "n_iter", {n_groups}),
                                 status_view.get_data<int32_t>({n_groups})};
  validate_thread_count(thread_count);
  const py::gil_scoped_release release_gil;
  dispatch_isa([&](auto isa) { em::fit_loss_gmm<isa>(args, thread_count); });
}

#ifdef GMMHM_CUDA
template <class T>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Device pointers are passed as integers, with 0 for null. They are not validated here: backends/gmm.py allocates them.
void fit_loss_gmm_cuda(uintptr_t losses_ptr, uintptr_t groups_ptr, uintptr_t init_ptr, int32_t loss_count,
                       int32_t n_groups, int32_t max_iter, float tol, float reg_covar, uintptr_t weights_ptr,
                       uintptr_t means_ptr, uintptr_t variances_ptr, uintptr_t clean_prob_ptr, uintptr_t n_iter_ptr,
                       uintptr_t status_ptr, uintptr_t workspace_ptr, int device, uintptr_t stream) {
  const em::KernelArguments args{to_pointer<float>(losses_ptr),
                                 to_pointer<int64_t>(groups_ptr),
                                 to_pointer<float>(init_ptr),
                                 loss_count,
                                 n_groups,
                                 max_iter,
                                 tol,
                                 reg_covar,
                                 to_pointer<float>(weights_ptr),
                                 to_pointer<float>(means_ptr),
                                 to_pointer<float>(variances_ptr),
                                 to_pointer<float>(clean_prob_ptr),
                                 to_pointer<int32_t>(n_iter_ptr),
                                 to_pointer<int32_t>(status_ptr)};
  const py::gil_scoped_release release_gil;  // the launch blocks while the stream's queue is full
  em::fit_loss_gmm_cuda(args, to_pointer<void>(workspace_ptr), device, to_pointer<void>(stream));
}
#endif

}  // namespace

void bind_em(py::module_& module) {
  module.def("fit_loss_gmm", fit_loss_gmm, "losses"_a, "groups"_a, "init"_a, "max_iter"_a, "tol"_a, "reg_covar"_a,
             "weights"_a, "means"_a, "variances"_a, "clean_prob"_a, "n_iter"_a, "status"_a, "thread_count"_a);
#ifdef GMMHM_CUDA
  module.def("fit_loss_gmm_cuda", fit_loss_gmm_cuda, "losses_ptr"_a, "groups_ptr"_a, "init_ptr"_a, "loss_count"_a,
             "n_groups"_a, "max_iter"_a, "tol"_a, "reg_covar"_a, "weights_ptr"_a, "means_ptr"_a, "variances_ptr"_a,
             "clean_prob_ptr"_a, "n_iter_ptr"_a, "status_ptr"_a, "workspace_ptr"_a, "device"_a, "stream"_a);
  module.def("get_cuda_workspace_bytes", em::get_cuda_workspace_bytes, "loss_count"_a, "n_groups"_a, "has_groups"_a);
#endif
}

}  // namespace gmmhm
