"""From tensors to kernels: the C++, CUDA and Triton backends, and the registry that selects among them."""
