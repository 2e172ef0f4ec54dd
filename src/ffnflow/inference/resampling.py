"""The same space in voxels of another size."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ffnflow.geometry import Box, vec3
from ffnflow.volumes.volume import Reader, read_indexed

_AT_ONCE = (32, 256, 256)  # source voxels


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
        return read_indexed(read, [self._middles(box, axis).astype(int) for axis in range(3)])

    def averaged(self, read: Reader, box: Box) -> np.ndarray:
        """The mean over each voxel, or between coarser ones a linear interpolation.

        Both sides are float32 (z, y, x, channels). Near a border, `read` is asked for more.
        """
        size = vec3(np.maximum(_AT_ONCE // np.maximum(self.steps, 1), 1))
        result = None
        for part in box.blocks(size):
            starts, weights = zip(*(self._weights(part, axis) for axis in range(3)), strict=True)
            values = read(Box.of_shape(one.shape[1] for one in weights).shift(vec3(starts)))
            for axis, matrix in enumerate(weights):
                lines = np.moveaxis(values, axis, 0)
                mixed = matrix @ lines.reshape(len(lines), -1)
                values = np.moveaxis(mixed.reshape(-1, *lines.shape[1:]), 0, axis)
            if result is None:
                result = np.empty((*box.shape, values.shape[-1]), np.float32)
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
