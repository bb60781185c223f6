"""An ImageNet network finds a football that a panorama's left and right edges cut in two.

Needs timm, which downloads ResNet-18.
"""

from itertools import product

import healpy
import numpy as np
import timm
import torch
from timm.data import ImageNetInfo

from oslo_ext import Grid, to_sphere
from oslo_ext.data.town_square import panorama_scene
from oslo_ext.functional import equirectangular_to_healpix

HEIGHT, NSIDE, FOOTBALL = 256, 128, 805  # the last is ImageNet's number for the class
BALL_LON, BALL_LAT, BALL_RADIUS = 180.0, -6.0, 0.35  # degrees, and a share of its distance


def with_a_football(photo: np.ndarray) -> np.ndarray:
    """Its panels lie around the corners of an icosahedron, in black, and of a dodecahedron."""
    golden = (1 + 5**0.5) / 2
    corners = np.array([(0, 1, golden), (1, 1, 1), (0, golden, 1 / golden)])
    signed = corners[:, None] * list(product((1, -1), repeat=3))
    panels = np.stack([np.roll(signed, turn, 2) for turn in range(3)], 1).reshape(3, -1, 3)
    panels /= np.linalg.norm(panels, axis=2, keepdims=True)

    rows, columns = (np.indices(photo.shape[:2]) + 0.5) * 180 / HEIGHT
    rays = healpy.ang2vec(180 - columns.ravel(), 90 - rows.ravel(), lonlat=True)
    centre = healpy.ang2vec(BALL_LON, BALL_LAT, lonlat=True)
    along = rays @ centre
    depth = (along**2 - 1 + BALL_RADIUS**2).clip(0) ** 0.5
    normals = (rays * (along - depth)[:, None] - centre) / BALL_RADIUS
    nearness = (panels @ normals.T).max(1)
    tone = np.where(nearness[0] - 0.03 > nearness[1:].max(0), 0.08, 0.97)
    tone *= 0.7 + 0.3 * normals @ (0.6, 0, 0.8)
    is_ball = ((along > 0) & (depth > 0)).reshape(HEIGHT, -1, 1)
    return np.where(is_ball, tone.reshape(HEIGHT, -1, 1), photo)


torch.set_grad_enabled(False)
model = to_sphere(timm.create_model("resnet18.a1_in1k", pretrained=True).eval())

photo = torch.from_numpy(with_a_football(panorama_scene(HEIGHT))).float()
mean, spread = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
image = ((photo - mean) / spread).permute(2, 0, 1)[None]
# A face's first rows lie to the south. Flipped, the photo is as near upright as a face allows.
x = equirectangular_to_healpix(image.flip(2), NSIDE)[:, :, None]  # (1, 3, 1, pixels)

features = model.forward_features(x)[0, :, 0].T  # (pixels at nside / 32, 512)
scores = model.fc(features)  # the classifier on each pixel, where it would take their mean
best = scores[:, FOOTBALL].argmax()
name = ImageNetInfo().index_to_description(int(scores[best].argmax()))

# After a stride of 32, a window is centred on the first of the 32 x 32 pixels that it stands for.
centres = (angles[:: 32**2].numpy() for angles in Grid(NSIDE).lonlat())
directions = healpy.ang2vec(*centres, lonlat=True)
(lon,), (lat,) = healpy.vec2ang(scores.softmax(1)[:, FOOTBALL].numpy() @ directions, lonlat=True)
print(f"the ball lies at longitude {BALL_LON:.1f}, latitude {BALL_LAT:.1f}")
print(f"found {name!r} at longitude {lon:.1f}, latitude {-lat:.1f}")
