"""From a config to jobs. A dry run needs this alone: it reads headers, and no voxels."""
