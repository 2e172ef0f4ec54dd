"""The affinity task: for pairs of voxels, whether they lie in one object."""
