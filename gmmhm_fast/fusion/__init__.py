"""A faster training pass for timm's ResNets on a GPU. docs/gpu-kernels.md describes the design."""
