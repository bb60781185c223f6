"""Fast CNNs on the HEALPix sphere, and a denoiser for 360° photos and depth maps."""

import sys
from importlib import import_module
from os.path import basename
from typing import Any

__version__ = "0.4.0"

# Names load on first use, so that the command starts without torch.
_NAMES = {
    ".functional.hierarchy": ["reorder"],
    ".functional.oslo": ["from_oslo_weight", "join_patches", "split_patches", "to_oslo_weight"],
    ".geometry.grid": ["Grid"],
    ".layers.bilateral": ["BilateralFilter", "SphereBilateralFilter"],
    ".geometry.view": ["View"],
    ".jobs.depth": ["denoise_depth", "estimate_depth_noise"],
    ".jobs.depth.noise": ["DepthNoise"],
    ".jobs.panorama": ["denoise_panorama"],
    ".jobs.sky": ["denoise_map"],
    ".layers.conv": ["SphereConv2d", "SphereConvTranspose2d", "SphereSubpixelConv2d"],
    ".layers.faces": ["FaceConv2d", "fuse_face_padding"],
    ".layers.hierarchy": ["SpherePixelShuffle", "SpherePixelUnshuffle", "SphereUpsample"],
    ".layers.multi_hop": ["SphereMultiHopConv2d"],
    ".layers.planar": ["to_sphere"],
    ".layers.pooling": ["SphereAvgPool2d", "SphereMaxPool2d", "SphereMaxUnpool2d"],
    ".layers.regrid": ["LatLonToSphere", "SphereToLatLon"],
    ".models.drunet": ["SphereDRUNet"],
    ".models.pcnn": ["PCNN"],
    ".models.srcnn": ["SRCNN"],
    ".ops.conv.kernel_choice": ["choose_conv_kernel", "conv_kernel"],
    ".ops.tables": ["clear_plan_cache"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("functional", "reference"):
        return import_module(f".{name}", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "functional", "reference"]


# Any other program may load an exported model or a checkpoint before it uses one of those names.
_program = sys.orig_argv[-len(sys.argv) :][:1]  # the script, or the module after `python -m`
if not {"oslo-ext", "oslo_ext"}.intersection(map(basename, _program)):
    import_module(".ops.torch_tools", __name__)
