"""Copies a volume's slow arrays to Zarr, once, with their options applied."""

import logging

import numpy as np

from ffnflow import layout
from ffnflow.artifacts import groups
from ffnflow.artifacts.atomic import atomic_folder
from ffnflow.settings.jobs import StagingJob
from ffnflow.settings.volumes import box_in
from ffnflow.stages.runner import Machine
from ffnflow.stages.sharing import with_progress
from ffnflow.volumes.volume import open_volume

log = logging.getLogger(__name__)

_KEPT = ("resolution", "voxel_size", "offset", "equalised", "bounding_boxes", "image_")
_SHARD = (layout.STAGED_SECTIONS, 1024, 1024)


def stage_volume(job: StagingJob, machine: Machine) -> None:
    """The copies have their sources' shapes, but only the box is filled in."""
    with atomic_folder(output := layout.staged(job.label)) as folder:
        groups.mark_zarr_group(folder, {})
        for key, reference in job.references.items():
            volume = open_volume(reference)
            box = box_in(job.box, volume.shape) if volume.shape == job.image_shape else volume.box
            attributes = {
                name: np.asarray(value).tolist()
                for name, value in volume.attributes.items()
                if name.startswith(_KEPT)
            }
            header = volume.shape, volume.dtype.name, _SHARD, attributes
            stored = groups.create_sharded_array(folder / key, *header)
            slabs = [slab & box for slab in volume.box.blocks((_SHARD[0], *volume.shape[1:]))]
            for slab in with_progress([slab for slab in slabs if slab.voxels], "slab"):
                groups.write_zarr(stored[slab.slices], volume.read(slab), output)
            log.info(f"Copied {box} of {reference} to {output}:{key}.")
