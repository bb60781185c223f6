"""From a window and a grid to the index tables that the convolution kernels follow."""
