"""Made-up volumes: EM-like packed neurites, and light microscopy of thin branching ones."""

import numpy as np
from scipy import ndimage

from ffnflow.geometry import Vec3

_VOXELS_PER_NEURITE_STEP = 190  # how densely centrelines fill the volume
_TREES_PER_IMAGE = 6


def packed_neurites(shape: Vec3, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A uint8 image and its uint32 labels. Label 0 is the space between cells."""
    labels = _labels(shape, rng)
    edges = ndimage.maximum_filter(labels, 2) != ndimage.minimum_filter(labels, 2)
    cytoplasm = rng.uniform(150, 190, labels.max() + 1)
    cytoplasm[0] = 215
    image = cytoplasm[labels] + 8 * _smooth_noise(shape, 1.5, rng)
    image -= 55 * (_smooth_noise(shape, 1.5, rng) > 1.9) * (labels > 0)  # organelles
    image[edges] = (45 + 22 * _smooth_noise(shape, 4, rng))[edges]  # in places, faint
    image = ndimage.gaussian_filter(image, 0.7) + rng.normal(0, 12, shape)
    return image.clip(0, 255).astype(np.uint8), labels


def branching_neurites(shape: Vec3, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A uint8 stack of unrelated 2-D images, each with a few bright trees, and their labels."""
    labels = np.zeros(shape, np.uint32)
    for z, section in enumerate(labels):
        for tree in range(_TREES_PER_IMAGE):
            _grow_tree(section, z * _TREES_PER_IMAGE + tree + 1, rng)
    brightness = 110 + 25 * _smooth_noise(shape, 3, rng)
    image = 30 + ndimage.gaussian_filter(brightness * (labels > 0), (0, 0.8, 0.8))
    image += 6 * _smooth_noise(shape, 8, rng) + rng.normal(0, 12, shape)
    return image.clip(0, 255).astype(np.uint8), labels


def _grow_tree(section: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """A branch ends at the border, or just short of another tree."""
    blocked = ndimage.binary_dilation(section > 0, iterations=5)
    root, heading = rng.uniform(0.15, 0.85, 2) * section.shape, rng.uniform(0, 2 * np.pi)
    tips = [(root, heading, 90), (root, heading + np.pi, 90)]
    centreline = np.zeros(section.shape, bool)
    while tips:
        place, heading, length = tips.pop()
        for left in range(length, 0, -1):
            if (place < 0).any() or (place >= section.shape).any() or blocked[*place.astype(int)]:
                break
            centreline[*place.astype(int)] = True
            heading += rng.normal(0, 0.12)
            place = place + np.array([np.sin(heading), np.cos(heading)])
            if rng.random() < 0.025:
                tips.append((place, heading + rng.choice([-0.9, 0.9]), 2 * left // 3))
    section[ndimage.binary_dilation(centreline, np.ones((3, 3), bool))] = label


def _smooth_noise(shape: Vec3, sigma: float, rng: np.random.Generator) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return noise / noise.std()


def _centreline(shape: Vec3, rng: np.random.Generator) -> np.ndarray:
    """(n, 3) voxels of a gently bending curve through a random point."""
    length = 2 * max(shape)
    headings = rng.normal(size=3) + np.cumsum(rng.normal(0, 0.15, (length, 3)), axis=0)
    path = np.cumsum(headings / np.linalg.norm(headings, axis=1, keepdims=True), axis=0)
    path += rng.uniform(0, shape) - path[length // 2]
    return path[((path >= 0) & (path < shape)).all(axis=1)].astype(int)


def _labels(shape: Vec3, rng: np.random.Generator) -> np.ndarray:
    """Each voxel joins the nearest neurite. A head start makes some of them thick."""
    nearest, labels = np.full(shape, np.inf), np.zeros(shape, np.uint32)
    wobble = np.stack([1.2 * _smooth_noise(shape, 4, rng) for _ in range(3)])
    steps, label = 0, 0
    while steps < np.prod(shape) / _VOXELS_PER_NEURITE_STEP:
        path = _centreline(shape, rng)
        steps, label = steps + len(path), label + 1
        empty = np.ones(shape, bool)
        empty[*path.T] = False
        distance = ndimage.distance_transform_edt(empty) - min(rng.exponential(2), 7)
        labels[distance < nearest] = label
        nearest = np.minimum(nearest, distance)
    labels[nearest > 11] = 0
    return ndimage.map_coordinates(labels, np.indices(shape) + wobble, order=0, mode="nearest")
