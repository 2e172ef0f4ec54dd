"""What the learnt score knows of a contact.

Saved models depend on the order and meaning of these features: see `Trees.features_version`.
"""

import numpy as np

from ffnflow.geometry import VoxelSize
from ffnflow.segmentation.contacts import BIN_BOUNDS
from ffnflow.segmentation.regions import (
    AFFINITY,
    GREY,
    GREY_SQUARED,
    HISTOGRAMS,
    INSIDE,
    PLACE,
    PRODUCTS,
    VOXELS,
    Regions,
)

MEAN_AFFINITY, LOG_SMALLER_SIZE = 0, 16  # the places of two features
_BIN_MIDDLES = (np.array([0, *BIN_BOUNDS]) + np.array([*BIN_BOUNDS, 1])) / 2
_TINY = 1e-6


class ContactFeatures:
    """Lengths are in the voxel's shortest sides."""

    def __init__(self, regions: Regions, voxel_size: VoxelSize) -> None:
        self._regions, self._spacing = regions, np.divide(voxel_size, min(voxel_size))
        bodies, contacts = regions.bodies, regions.contacts
        self._voxels = np.maximum(bodies[:, VOXELS], 1)
        centres = bodies[:, PLACE] / self._voxels[:, None]
        products = (bodies[:, PRODUCTS] / self._voxels[:, None]).reshape(-1, 3, 3)
        spread = products - centres[:, :, None] * centres[:, None, :]
        spread = spread * np.outer(self._spacing, self._spacing) + np.eye(3)
        self._centres, self._depth = centres * self._spacing, spread[:, 0, 0]
        self._variances, self._axes = np.linalg.eigh(spread)  # the longest axis is the last column
        self._grey = bodies[:, GREY] / self._voxels
        squares = bodies[:, GREY_SQUARED] / self._voxels
        self._contrast = np.sqrt(np.maximum(squares - self._grey**2, 0))

        self._areas = contacts[:, HISTOGRAMS].sum(axis=1)
        self._means = contacts[:, AFFINITY] / self._areas
        ends, count = regions.ends.ravel(), len(bodies)
        self._surface = np.bincount(ends, self._areas.repeat(2), count)
        self._openness = np.bincount(ends, contacts[:, AFFINITY].repeat(2), count)
        self._best = np.zeros(count)
        np.maximum.at(self._best, ends, self._means.repeat(2))

    def __getitem__(self, some: slice) -> np.ndarray:
        """float32 (contacts, FEATURES)."""
        small, large = self._regions.ends[some].T
        places = self._regions.contacts[some, PLACE] / self._areas[some, None] * self._spacing
        from_small, from_large = places - self._centres[small], places - self._centres[large]
        columns = [
            *self._of_affinities(some),
            *self._of_side(some, small, from_small),
            *self._of_side(some, large, from_large),
            np.abs(_cosine(self._axes[small, :, -1], self._axes[large, :, -1])),
            _cosine(from_small, from_large),
            np.abs(self._grey[small] - self._grey[large]),
            np.abs(self._contrast[small] - self._contrast[large]),
        ]
        return np.stack(columns, axis=1, dtype=np.float32)

    def _of_affinities(self, some: slice) -> list[np.ndarray]:
        areas, means = self._areas[some], self._means[some]
        along_z, in_plane = np.split(self._regions.contacts[some, HISTOGRAMS], 2, axis=1)
        histogram = along_z + in_plane
        above = histogram[:, ::-1].cumsum(axis=1)[:, -2::-1]  # each of the bins' bounds
        variances = (histogram * (_BIN_MIDDLES - means[:, None]) ** 2).sum(axis=1) / areas
        return [
            means,
            np.sqrt(variances),
            np.log(areas),
            along_z.sum(axis=1) / areas,
            # A direction without pairs gets the overall mean.
            *((one @ _BIN_MIDDLES + means) / (one.sum(axis=1) + 1) for one in (along_z, in_plane)),
            *(above / areas[:, None]).T,
            *np.log1p(above[:, 1::2]).T,
        ]

    def _of_side(self, some: slice, region: np.ndarray, to_contact: np.ndarray) -> list[np.ndarray]:
        axes, variances = self._axes[region], self._variances[region]
        along_axes = np.einsum("ni,nij->nj", to_contact, axes)
        return [
            np.log(self._voxels[region]),
            *np.log(variances).T,
            np.log(self._depth[region]),
            self._regions.bodies[region, INSIDE] / self._voxels[region],
            np.abs(_cosine(to_contact, axes[..., -1])),  # 1 if the contact lies at its tip
            np.log1p(np.sqrt((along_axes**2 / variances).sum(axis=1))),
            self._areas[some] / self._surface[region],
            self._regions.contacts[some, AFFINITY] / (self._openness[region] + _TINY),
            self._best[region] - self._means[some],
            self._openness[region] / self._surface[region],
            self._grey[region],
            self._contrast[region],
        ]


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + _TINY)
