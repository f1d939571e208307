"""Batch loading: the sampling plan, the producers that execute it, and their kernels."""
