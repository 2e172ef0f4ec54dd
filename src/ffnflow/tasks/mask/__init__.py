"""The mask task: a class for each voxel."""
