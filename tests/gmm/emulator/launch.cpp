// ctypes entry point that runs the CUDA EM kernel on the emulator. Returns false if it wrote past its workspace.
#include "kernels/em/cuda.cu"

void call_kernel(const void* kernel_ptr, void** arguments) {
  using namespace gmmhm::em;
  reinterpret_cast<decltype(&fit_loss_gmm_kernel)>(const_cast<void*>(kernel_ptr))(
      *static_cast<KernelArguments*>(arguments[0]), *static_cast<Workspace*>(arguments[1]),
      *static_cast<unsigned*>(arguments[2]));
}

extern "C" bool launch_emulated_kernel(const gmmhm::em::KernelArguments* args_ptr, int multiprocessor_count) {
  using namespace gmmhm::em;
  constexpr unsigned kSentinel = 1;  // equals the tag of the first E-step
  const size_t word_count =
      get_cuda_workspace_bytes(args_ptr->loss_count, args_ptr->n_groups, args_ptr->groups_ptr) / 4;
  std::vector<unsigned> workspace(word_count + 1024, kSentinel);
  fit_loss_gmm_cuda(*args_ptr, workspace.data(), multiprocessor_count, nullptr);
  return std::count(workspace.begin() + word_count, workspace.end(), kSentinel) == 1024;
}
