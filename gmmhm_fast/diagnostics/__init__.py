"""Checks of the installation and of the kernels on this machine."""
