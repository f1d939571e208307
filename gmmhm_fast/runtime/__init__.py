"""Where and how code executes: devices, processes, precision, CUDA graphs, batched inference and progress."""
