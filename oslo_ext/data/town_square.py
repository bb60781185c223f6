"""A ray-traced town square, seen as a panorama and by a depth camera. z is up."""

import numpy as np
from numpy.typing import ArrayLike

_EYE_HEIGHT = 1.6
_SUN = np.array([0.36, -0.48, 0.8], np.float32)
_WALL_RADIUS = 9.0
_HOUSES = 22
# Each ball rests on the ground: x, y, radius and colour.
_BALLS = (
    (4.0, 0.3, 1.0, (0.85, 0.25, 0.2)),
    (3.0, -1.3, 0.55, (0.95, 0.75, 0.2)),
    (5.2, 2.3, 0.8, (0.2, 0.45, 0.85)),
    (-0.5, 3.5, 1.1, (0.25, 0.7, 0.45)),
    (-3.5, -0.2, 0.9, (0.7, 0.4, 0.8)),
    (-1.0, -3.0, 0.7, (0.9, 0.9, 0.88)),
)


def _mix(first: ArrayLike, second: ArrayLike, share: np.ndarray) -> np.ndarray:
    return first + np.subtract(second, first) * share.clip(0, 1)[:, None]


def _mottle(points: np.ndarray) -> np.ndarray:
    """A smooth random texture of about unit spread, with detail at many scales."""
    random = np.random.default_rng(0)
    scales = np.geomspace(1, 14, 20)
    waves = (random.normal(size=(3, 20)) * scales).astype(np.float32)
    phases = random.uniform(0, 2 * np.pi, 20).astype(np.float32)
    return np.sin(points @ waves + phases) @ (0.6 * scales**-0.7).astype(np.float32)


def _sky(rays: np.ndarray) -> np.ndarray:
    blue = _mix((0.72, 0.82, 0.93), (0.22, 0.42, 0.8), 1.4 * rays[:, 2])
    return _mix(blue, (0.97, 0.96, 0.95), _mottle(rays * np.array([2, 2, 5], np.float32)) - 0.3)


def _ground(points: np.ndarray) -> np.ndarray:
    tile = np.floor(points[:, :2] / 0.8).sum(1) % 2
    colour = (
        _mix((0.72, 0.66, 0.58), (0.42, 0.38, 0.36), tile) * (1 + 0.05 * _mottle(points))[:, None]
    )
    for x, y, radius, _ in _BALLS:
        to_centre = np.array([x, y, radius - _EYE_HEIGHT], np.float32) - points
        miss = np.sqrt(np.abs((to_centre**2).sum(1) - (to_centre @ _SUN) ** 2))
        colour *= (0.55 + 0.45 * (6 * (miss / radius - 0.9)).clip(0, 1))[:, None]
    return colour


def _houses(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The colour of the ring of houses, and whether each point is below the roofs."""
    random = np.random.default_rng(1)
    around = (np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) + 0.5) * _HOUSES
    house, height = around.astype(int) % _HOUSES, points[:, 2] + _EYE_HEIGHT
    eaves = 1.5 * random.integers(2, 5, _HOUSES)[house]
    walls = np.array([0.8, 0.68, 0.56]) + random.uniform(-0.16, 0.16, (_HOUSES, 3))
    window = (np.abs(3 * around % 1 - 0.5) < 0.22) & (np.abs(height / 1.5 % 1 - 0.55) < 0.25)
    colour = _mix(walls[house], (0.14, 0.18, 0.26), window)
    colour = _mix(colour, (0.55, 0.26, 0.2), height > eaves)
    return colour, height < eaves + 1.2 - 2.4 * np.abs(around % 1 - 0.5)


def _trace(rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The colour that each unit ray meets, and how far away: infinitely for the sky."""
    rays = rays.astype(np.float32)
    to_wall = _WALL_RADIUS / np.hypot(rays[:, 0], rays[:, 1]).clip(1e-6)
    colour, walled = _houses(rays * to_wall[:, None])
    distance = np.where(walled, to_wall, np.inf)
    colour[~walled] = _sky(rays[~walled])

    to_ground = _EYE_HEIGHT / (-rays[:, 2]).clip(1e-6)
    hit = to_ground < np.minimum(distance, to_wall)
    colour[hit], distance[hit] = _ground(rays[hit] * to_ground[hit, None]), to_ground[hit]

    for x, y, radius, paint in _BALLS:
        centre = np.array([x, y, radius - _EYE_HEIGHT], np.float32)
        along = rays @ centre
        inside = radius**2 - (centre @ centre - along**2)
        to_ball = along - np.sqrt(inside.clip(0))
        hit = (inside > 0) & (to_ball > 0) & (to_ball < distance)
        normal = (rays[hit] * to_ball[hit, None] - centre) / radius
        striped = _mix(paint, (0.95, 0.95, 0.92), np.sin(12 * normal @ (0.3, 0.5, 0.8)) > 0.6)
        colour[hit] = striped * (0.62 + 0.38 * normal @ _SUN)[:, None]
        distance[hit] = to_ball[hit]
    return colour.clip(0, 1), distance


def panorama_scene(height: int) -> np.ndarray:
    """(height, 2 * height, 3) float32 in [0, 1], equirectangular, with four rays a pixel."""
    rows, columns = np.indices((height, 2 * height)).reshape(2, -1)
    total = np.zeros((rows.size, 3), np.float32)
    for down, across in ((0.125, 0.375), (0.375, 0.875), (0.625, 0.125), (0.875, 0.625)):
        latitude = np.pi / 2 - (rows + down) * np.pi / height
        longitude = np.pi - (columns + across) * np.pi / height
        ring = np.cos(latitude)
        rays = [ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]
        total += _trace(np.stack(rays, 1))[0]
    return total.reshape(height, 2 * height, 3) / 4


def depth_scene(height: int, width: int) -> np.ndarray:
    """(height, width) float32 millimetres along the camera's axis. The sky is a hole: 0."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    focal = 0.8 * width
    rays = np.stack([np.full(rows.size, focal), width / 2 - columns, 0.4 * height - rows], 1)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    depth = 1000 * _trace(rays)[1] * rays[:, 0]
    return np.nan_to_num(depth, posinf=0).reshape(height, width).astype(np.float32)
