"""Where flood filling starts: the places that lie farthest from the image's edges."""

import edt
import numpy as np
from scipy import ndimage
from skimage.feature import peak_local_max

from ffnflow.geometry import VoxelSize

_BLUR = 49 / 6  # voxels
_MIN_DISTANCE = 3


def find_seeds(image: np.ndarray, voxel_size: VoxelSize, per_section: bool) -> np.ndarray:
    """(n, 3), in ascending z,y,x order."""
    if per_section:
        found = (_peaks(section, voxel_size[1:]) for section in image)
        seeds = np.concatenate([np.insert(yx, 0, z, axis=1) for z, yx in enumerate(found)])
    else:
        seeds = _peaks(image, voxel_size)
    return seeds[np.lexsort(seeds.T[::-1])]


def _peaks(image: np.ndarray, voxel_size: tuple[float, ...]) -> np.ndarray:
    gradient = ndimage.generic_gradient_magnitude(image.astype(np.float32), ndimage.sobel)
    edges = gradient > ndimage.gaussian_filter(gradient, _BLUR, mode="reflect")
    if not edges.any():  # a blank section
        return np.empty((0, image.ndim), int)
    distance = edt.edt(~edges, anisotropy=np.divide(voxel_size, min(voxel_size)))
    ties = np.random.RandomState(42).rand(*image.shape) * 1e-4  # the original's, for equal seeds
    return peak_local_max(distance + ties, _MIN_DISTANCE, threshold_abs=0, threshold_rel=0)
