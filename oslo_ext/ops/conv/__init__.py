"""The dense and depthwise convolutions as torch ops."""
