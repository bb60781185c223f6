"""The SphereDRUNet paper's comparison of denoising on the sphere and on projections."""
