"""Painters of the synthetic domains. ``kind`` draws what a class shares, ``own`` what one image adds."""

import colorsys

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

SIDE = 84
_CANVAS = 2 * SIDE  # drawn large and reduced, for smooth edges


def shapes(kind: Generator, own: Generator) -> Image.Image:
    """An assembly of three coloured parts among clutter."""
    image = _ground(own, own.random(), 0.35)
    pen = ImageDraw.Draw(image)
    for _ in range(3):
        speck = _ring(own.integers(3, 7), own.uniform(0.1, 0.25), own.random()) + own.uniform(-1, 1, 2)
        pen.polygon(_pixels(speck), _colour(own.random(), 0.6, own.uniform(0.3, 1)))
    pose = _pose(own, turn=0.5, shift=0.15)
    for _ in range(3):
        corners = kind.integers(3, 7)
        radii = kind.uniform(0.3, 0.55) * np.tile([1, kind.choice([0.45, 1])], corners)
        part = _ring(2 * corners, radii, kind.random()) * kind.uniform(0.6, 1.3, 2)
        part += kind.uniform(-0.4, 0.4, 2) + own.normal(0, 0.06, 2)
        fill = _colour(kind.random() + own.normal(0, 0.06), own.uniform(0.5, 1), own.uniform(0.6, 1))
        pen.polygon(_pixels(part, pose), fill, "black")
    return _finish(image, own, noise=5)


def glyphs(kind: Generator, own: Generator) -> Image.Image:
    """Pen strokes, white on black, in an unsteady hand."""
    image = Image.new("RGB", (_CANVAS, _CANVAS))
    pen, pose, width = ImageDraw.Draw(image), _pose(own, turn=0.25, shift=0.1), int(own.integers(4, 9))
    t = np.linspace(0, 1, 24)[:, None]
    bezier = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    for _ in range(3):
        handles = kind.uniform(-0.85, 0.85, (4, 2)) + own.normal(0, 0.12, (4, 2))
        pen.line(_pixels(bezier @ handles, pose), "white", width, joint="curve")
    return _finish(image, own, noise=0)


def weaves(kind: Generator, own: Generator) -> Image.Image:
    """A warped texture of three waves, whose colours say nothing of its class."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2), axis=-1)
    grid = grid + 0.05 * np.sin(grid[..., ::-1] * own.uniform(2, 5, 2) + own.uniform(0, 7, 2))
    angles = kind.uniform(0, np.pi, 3) + own.normal(0, 0.25)
    waves = np.stack([np.cos(angles), np.sin(angles)]) * kind.uniform(8, 36, 3) * own.uniform(0.8, 1.25)
    height = np.sin(grid @ waves + own.uniform(0, 7, 3)) @ kind.uniform(0.3, 1, 3)
    mix = (0.5 + 0.5 * np.tanh(kind.uniform(1, 5) * (height - kind.uniform(-0.7, 0.7))))[..., None]
    dark, light = (np.array(_colour(own.random(), own.uniform(0, 0.5), value)) for value in (0.3, 0.85))
    return _finish(Image.fromarray((dark + mix * (light - dark)).astype(np.uint8)), own, noise=8)


def blooms(kind: Generator, own: Generator) -> Image.Image:
    """Fine-grained: flowers on foliage that differ in their petals and hues."""
    image = _ground(own, own.normal(0.3, 0.05), 0.7)
    pen, pose = ImageDraw.Draw(image), _pose(own, turn=np.pi, shift=0.2)
    hue = kind.uniform(0.6, 1.18) + own.normal(0, 0.04)
    petals, point, saturation = kind.integers(4, 13), kind.uniform(0.3, 2.5), kind.uniform(0.3, 0.9)
    lobes = np.abs(np.cos(np.linspace(0, np.pi * petals, 180, endpoint=False))) ** point
    for layer, size in enumerate([0.8, kind.uniform(0.3, 0.65)]):
        radii = size * (0.35 + 0.65 * lobes) * (1 + own.normal(0, 0.012, len(lobes)))
        tint = hue + layer * kind.normal(0, 0.08), saturation + own.normal(0, 0.1), own.uniform(0.7, 1)
        pen.polygon(_pixels(_ring(len(radii), radii, layer / 2 / petals), pose), _colour(*tint), (60, 40, 40))
    pen.polygon(_pixels(_ring(24, kind.uniform(0.08, 0.22)), pose), _colour(0.12, 0.9, kind.uniform(0.2, 1)))
    return _finish(image, own, noise=5)


def signs(kind: Generator, own: Generator) -> Image.Image:
    """Road signs with a block pictogram, blurred and dimly lit."""
    image = _ground(own, own.random(), 0.15)
    pen, pose = ImageDraw.Draw(image), _pose(own, turn=0.15, shift=0.1)
    corners, rim = kind.choice([4, 6, 32]), _colour(kind.choice([0, 0.13, 0.62]), 0.9, 0.8)
    pen.polygon(_pixels(_ring(corners, 0.92), pose), rim)
    pen.polygon(_pixels(_ring(corners, 0.72), pose), (235, 235, 225))
    for cell in kind.choice(9, kind.integers(3, 7), replace=False):
        block = _ring(4, 0.17, 1 / 8) + 0.24 * (np.array(divmod(cell, 3)) - 1)
        pen.polygon(_pixels(block, pose), (20, 20, 20))
    light = own.uniform(0.45, 1)
    image = image.filter(ImageFilter.GaussianBlur(own.uniform(0.5, 3.5))).point(lambda value: value * light)
    return _finish(image, own, noise=5)


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, min(max(saturation, 0), 1), value))


def _ground(own: Generator, hue: float, saturation: float) -> Image.Image:
    patches = [_colour(hue + own.normal(0, 0.04), saturation, own.uniform(0.2, 0.7)) for _ in range(25)]
    small = Image.fromarray(np.array(patches, np.uint8).reshape(5, 5, 3))
    return small.resize((_CANVAS, _CANVAS), Image.Resampling.BICUBIC)


def _ring(count: int | np.integer, radii: float | np.ndarray, turns: float = 0) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(count) / count + turns)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


def _pose(own: Generator, turn: float, shift: float) -> np.ndarray:
    """A random affine map: two rows of its matrix, then its offset."""
    angle = own.uniform(-turn, turn)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.vstack([rotation * own.uniform(0.75, 1.05, 2), own.uniform(-shift, shift, 2)])


def _pixels(points: np.ndarray, pose: np.ndarray | None = None) -> list[float]:
    """Canvas coordinates of points in the square from -1 to 1."""
    placed = points if pose is None else points @ pose[:2] + pose[2]
    return ((placed + 1) * _CANVAS / 2).ravel().tolist()


def _finish(image: Image.Image, own: Generator, noise: float) -> Image.Image:
    pixels = np.asarray(image.reduce(image.width // SIDE)) + own.normal(0, noise, (SIDE, SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
