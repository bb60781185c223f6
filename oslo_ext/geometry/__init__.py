"""HEALPix grids, and the tables that let kernels work on them without knowing HEALPix."""
