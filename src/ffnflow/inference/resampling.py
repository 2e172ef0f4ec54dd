"""The same space in voxels of another size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ffnflow.geometry import Box, VoxelSize, has_thick_sections, vec3
from ffnflow.volumes.volume import Reader, read_indexed

_AT_ONCE = (32, 256, 256)  # source voxels
_SAME_SIZE, _SAME_THICKNESS = 1.1, 1.5  # ratios of voxel sizes


def resampling_factors(ours: VoxelSize, learnt: Sequence[VoxelSize], is_flat: bool) -> np.ndarray:
    """The model's voxels in one of ours, along each axis, at the closest size that it learnt."""
    closest = min(learnt, key=lambda size: np.abs(np.log(np.divide(ours, size))).sum())
    factors = np.divide(ours, closest)
    ratios = np.maximum(factors, 1 / factors)
    # Between thick sections, an interpolation shows no real tissue.
    are_thick = has_thick_sections(ours) and has_thick_sections(closest)
    if is_flat or (are_thick and ratios[0] <= _SAME_THICKNESS):
        ratios[0] = 1
    return np.where(ratios <= _SAME_SIZE, 1, factors)


@dataclass(frozen=True)
class Resampling:
    """Makes the voxels of `target` out of those of `source`. The two cover the same space."""

    source: Box
    target: Box

    @property
    def inverse(self) -> "Resampling":
        return Resampling(self.target, self.source)

    @property
    def steps(self) -> np.ndarray:
        """The source voxels in a target voxel, along each axis."""
        return np.divide(self.source.shape, self.target.shape)

    def covering(self, box: Box) -> Box:
        """The source voxels that a box of the target touches."""
        start, stop = np.subtract([box.start, box.stop], self.target.start) * self.steps
        touched = Box(vec3(np.floor(start)), vec3(np.ceil(stop)))
        return touched.shift(self.source.start) & self.source

    def nearest(self, read: Reader, box: Box) -> np.ndarray:
        """For ids and flags. `box` lies in the target."""

        def pick(part: Box) -> np.ndarray:
            return read_indexed(read, [self._middles(part, axis).astype(int) for axis in range(3)])

        return self._in_parts(pick, box)

    def averaged(self, read: Reader, box: Box) -> np.ndarray:
        """The mean over each voxel, or between coarser ones a linear interpolation.

        Both sides are float32 (z, y, x, channels). Near a border, `read` is asked for more.
        """

        def mix(part: Box) -> np.ndarray:
            starts, weights = zip(*(self._weights(part, axis) for axis in range(3)), strict=True)
            values = read(Box.of_shape(one.shape[1] for one in weights).shift(vec3(starts)))
            for axis, matrix in enumerate(weights):
                lines = np.moveaxis(values, axis, 0)
                mixed = matrix @ lines.reshape(len(lines), -1)
                values = np.moveaxis(mixed.reshape(-1, *lines.shape[1:]), 0, axis)
            return values

        return self._in_parts(mix, box)

    def _in_parts(self, make: Reader, box: Box) -> np.ndarray:
        """So that a much finer source is never held at once."""
        result = None
        for part in box.blocks(vec3(np.maximum(_AT_ONCE // np.maximum(self.steps, 1), 1))):
            values = make(part)
            if result is None:
                result = np.empty((*box.shape, *values.shape[3:]), values.dtype)
            result[part.slices_in(box)] = values
        assert result is not None
        return result

    def _middles(self, box: Box, axis: int) -> np.ndarray:
        """Of the box's voxels, in the source, where voxel i reaches from i to i + 1."""
        middles = np.arange(box.start[axis], box.stop[axis]) - self.target.start[axis] + 0.5
        return self.source.start[axis] + middles * self.steps[axis]

    def _weights(self, box: Box, axis: int) -> tuple[int, sparse.csr_array]:
        """The first source voxel that is needed, and its and the next ones' shares."""
        middles, reach = self._middles(box, axis)[:, None], max(self.steps[axis], 1) / 2
        voxels = np.arange(np.floor(middles.min() - reach), np.ceil(middles.max() + reach))
        shared = np.minimum(middles + reach, voxels + 1) - np.maximum(middles - reach, voxels)
        return int(voxels[0]), sparse.csr_array((shared.clip(0) / (2 * reach)).astype(np.float32))
