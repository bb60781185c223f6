"""The kernels as torch ops, each under one autograd function."""
