"""Photos, depth maps and sky maps on disk: read as they are, written back with nothing lost.

`photo`, `depth` and `sky_map` each read one kind of file. Nothing here imports torch.
"""
