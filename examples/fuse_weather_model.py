"""physicsnemo's HEALPix U-Net before and after fuse_face_padding: the same numbers, sooner.

Needs nvidia-physicsnemo. The weights are random; a checkpoint loads before or after.
"""

import copy
import time

import torch
from omegaconf import OmegaConf
from physicsnemo.models.dlwp_healpix import HEALPixUNet

from oslo_ext import fuse_face_padding

NSIDE, FIELDS = 32, 7


def part(name: str, **arguments) -> dict:
    return {"_target_": f"physicsnemo.models.dlwp_healpix.layers.{name}", **arguments}


block = part("ConvNeXtBlock", activation={"_target_": "torch.nn.GELU"})
config = OmegaConf.create(
    {
        "encoder": part(
            "UNetEncoder",
            conv_block=block,
            down_sampling_block=part("HEALPixAvgPool"),
            n_channels=[32, 16, 16],
            dilations=[1, 2, 4],
            _recursive_=False,
        ),
        "decoder": part(
            "UNetDecoder",
            conv_block=block,
            up_sampling_block=part("TransposedConvUpsample"),
            output_layer=part("BasicConvBlock", kernel_size=1),
            n_channels=[16, 16, 32],
            dilations=[4, 2, 1],
            _recursive_=False,
        ),
    }
)
torch.manual_seed(0)
torch.set_grad_enabled(False)
before = HEALPixUNet(
    config.encoder,
    config.decoder,
    input_channels=FIELDS,
    output_channels=FIELDS,
    n_constants=2,
    decoder_input_channels=1,
    input_time_dim=1,
    output_time_dim=1,
)
after = fuse_face_padding(copy.deepcopy(before))

# The fields, the sunlight and the constant maps, with batch, face and time as physicsnemo has them.
inputs = [
    torch.randn(*shape, NSIDE, NSIDE) for shape in [(1, 12, 1, FIELDS), (1, 12, 1, 1), (12, 2)]
]
difference = (after(inputs) - before(inputs)).abs().max()
print(f"the forecasts differ by at most {difference:.7f}")
for name, model in ("before", before), ("after", after):
    start = time.perf_counter()
    model(inputs)
    print(f"{name:>6}: {1000 * (time.perf_counter() - start):.0f} ms")
