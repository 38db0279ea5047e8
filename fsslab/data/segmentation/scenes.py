"""Painters of the synthetic domains. Each takes a class's number, and gives colours in 0-1 and that class's mask."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image

Scene = tuple[np.ndarray, np.ndarray]
Painter = Callable[[int, Generator], Scene]

SIDE = 256
_Y, _X = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j].astype(np.float32)


def objects(kind: int, random: Generator) -> Scene:
    """A patterned shape among others, on a cluttered ground."""
    ground = 0.5 + 0.15 * _colour_noise(random, 4) + 0.06 * _colour_noise(random, 24)
    others = random.choice([k for k in range(12) if k != kind], 3, replace=False)
    return _arrange(ground, [*others, kind], (0.25, 0.5), random)


def cutouts(kind: int, random: Generator) -> Scene:
    """One large shape that the source never shows, with a look-alike, under a studio light."""
    ground = random.uniform(0.6, 0.9) + 0.05 * _colour_noise(random, 2)
    image, mask = _arrange(ground, [12 + (kind + int(random.integers(1, 6))) % 6, 12 + kind], (0.4, 0.65), random)
    return image * (1 + 0.2 * _noise(random, 2)[..., None]), mask


def aerial(kind: int, random: Generator) -> Scene:
    """Parcels of land in like colours, told apart by their texture."""
    centres = random.uniform(-1, 1, (7, 2, 1, 1))
    y, x = _Y + 0.05 * _noise(random, 8), _X + 0.05 * _noise(random, 8)
    parcels = ((y - centres[:, 0]) ** 2 + (x - centres[:, 1]) ** 2).argmin(0)
    covers = random.integers(4, size=7)
    by_area = np.argsort(np.bincount(parcels.ravel(), minlength=7))
    covers[by_area[-2:]] = kind, (kind + random.integers(1, 4)) % 4
    rows = np.sin(random.uniform(50, 80) * _turned(random)[0])
    roofs = np.kron(random.normal(size=(32, 32)), np.ones((8, 8))) * (np.sin(25 * _X) < 0.8)
    textures = [0.05 * rows, 0.08 * _noise(random, 80), 0.05 * _noise(random, 20), 0.09 * roofs]
    colours = np.array([[0.5, 0.5, 0.32], [0.3, 0.38, 0.27], [0.46, 0.44, 0.33], [0.48, 0.45, 0.42]])
    image = (colours[covers] + random.normal(0, 0.03, (7, 1)) + random.normal(0, 0.03, 3))[parcels]
    return image + np.choose(covers[parcels], textures)[..., None], covers[parcels] == kind


def lesions(kind: int, random: Generator) -> Scene:
    """A soft-edged blot on skin, under hairs and a vignette."""
    y, x = _turned(random, spread=0.3)
    radius = np.hypot(y, x * random.uniform(1, 1.5)) / random.uniform(0.3, 0.65) + 0.12 * _noise(random, 7)
    depth, blotches = [(0.55, 0.1), (0.4, 0.45), (0.22, 0.15)][kind]
    pigment = depth * random.uniform(0.7, 1.2) * (1 + blotches * _noise(random, 20)) * _fade(radius, 0.12)
    skin = random.uniform(0.75, 1.05) * np.array([0.88, 0.7, 0.62]) + random.normal(0, 0.03, 3)
    image = skin * (1 - pigment[..., None] * [0.8, 1.1, 1.2]) + 0.025 * _noise(random, 6)[..., None]
    for _ in range(random.integers(7)):
        image *= 1 - 0.6 * (np.abs(_turned(random, spread=0.8)[0] + 0.1 * _noise(random, 3)) < 0.006)[..., None]
    return image * (1 - random.uniform(0, 0.35) * (_X**2 + _Y**2) ** 2)[..., None].clip(0), radius < 1


def scans(kind: int, random: Generator) -> Scene:
    """Two dark lobes behind ribs, in a grey body on a ground as dark as they are."""
    scale, tilt = random.uniform(0.75, 1.15), random.normal(0, 0.1)
    y, x = ((a - random.uniform(-0.2, 0.2)) / scale for a in (_Y + tilt * _X, _X - tilt * _Y))
    lobes = np.hypot((np.abs(x) - 0.36 - 0.12 * y) / 0.25, y / random.uniform(0.5, 0.7)) + 0.06 * _noise(random, 6)
    lobes = np.maximum(lobes, 2 - np.hypot(x - 0.1, y - 0.35) / 0.25)
    body = _fade(np.hypot(x / 0.85, y / 1.3), 0.04)
    ribs = np.sin(random.uniform(24, 32) * (y - 0.4 * x**2)).clip(0) * _fade(np.abs(y) / 0.8, 0.1)
    grey = 0.15 + body * (0.5 + 0.1 * ribs - random.uniform(0.2, 0.4) * _fade(lobes, 0.08))
    grey = (grey + 0.04 * _noise(random, 10) + 0.02 * _noise(random, 128)).clip(0) ** random.uniform(0.7, 1.4)
    return grey[..., None].repeat(3, axis=2), lobes < 1


def _arrange(image: np.ndarray, kinds: list[int], sizes: tuple[float, float], random: Generator) -> Scene:
    """Paint a shape of each kind, and give the mask of the last. A kind has its outline, colour and pattern."""
    for kind in kinds:
        look = np.random.default_rng(kind)
        y, x = (axis / random.uniform(*sizes) for axis in _turned(random, spread=0.55))
        outline = 1 + look.uniform(0.1, 0.3) * np.cos((2 + kind % 5) * np.arctan2(y, x))
        mask = np.hypot(y, x) < outline
        y, x = look.uniform(8, 20) * np.array([y, x])
        pattern = [np.sin(x), np.sin(x) * np.sin(y), np.sin(np.hypot(y, x))][kind % 3]
        colour = look.uniform(0.2, 0.8, 3) + random.normal(0, 0.08, 3)
        image = np.where(mask[..., None], colour + 0.16 * np.tanh(3 * pattern)[..., None], image)
    return image + 0.02 * _colour_noise(random, 128), mask


def _turned(random: Generator, spread: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates about a random centre, at a random angle."""
    y, x, angle = (
        _Y - random.uniform(-spread, spread),
        _X - random.uniform(-spread, spread),
        random.uniform(0, 2 * np.pi),
    )
    return y * np.cos(angle) - x * np.sin(angle), y * np.sin(angle) + x * np.cos(angle)


def _fade(radius: np.ndarray, softness: float) -> np.ndarray:
    return (1 - np.tanh((radius - 1) / softness)) / 2


def _noise(random: Generator, cells: int) -> np.ndarray:
    coarse = Image.fromarray(random.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def _colour_noise(random: Generator, cells: int) -> np.ndarray:
    return np.stack([_noise(random, cells) for _ in range(3)], axis=2)
