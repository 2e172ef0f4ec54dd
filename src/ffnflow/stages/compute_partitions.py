"""The partitions of one volume at one radius."""

import logging

import h5py
import numpy as np

from ffnflow import layout
from ffnflow.geometry import Box, add, negate
from ffnflow.io.atomic import atomic_path
from ffnflow.io.labelled import LabelledVolume
from ffnflow.io.partitions import BACKGROUND, DATASET, NEVER, write_partitions
from ffnflow.sampling.partitions import Partitioner, large_objects, object_sizes
from ffnflow.settings.jobs import PartitionJob
from ffnflow.settings.stages import Sphere
from ffnflow.stages.runner import Machine

log = logging.getLogger(__name__)


def compute_partitions(job: PartitionJob, machine: Machine) -> None:
    volume = LabelledVolume(job.volume)
    region = volume.label_box
    to_file = negate(region.start)  # the file holds the region alone

    def forbidden(box: Box, labels: np.ndarray) -> np.ndarray:
        mask = ~volume.known(box, labels)
        if job.rules.avoid_exclude:
            from scipy.ndimage import maximum_filter

            context = box.grow(job.radius)
            touched = maximum_filter(volume.excluded(context), [2 * r + 1 for r in job.radius])
            mask |= touched[box.slices_in(context)]
        return mask

    sizes = object_sizes(volume.labels, region)
    objects = large_objects(sizes, job.rules.min_size, job.ids)
    spheres = [
        Sphere(center=add(sphere.center, negate(volume.offset)), radius=sphere.radius)
        for sphere in job.spheres
    ]
    partitioner = Partitioner(
        volume.labels, region, job.radius, job.rules.thresholds, objects, spheres, forbidden
    )
    image_box = volume.image_box.shift(to_file)
    with atomic_path(layout.partitions(job.label)) as partial, h5py.File(partial, "w") as file:
        counts = write_partitions(
            file,
            DATASET,
            region.shape,
            job.radius,
            ((box.shift(to_file), classes) for box, classes in partitioner.blocks(machine.threads)),
            [box.shift(to_file) for box in volume.bounding_boxes()],
            origin=region.start,
            image_box=(image_box.start, image_box.stop),
            min_size=job.rules.min_size,
            largest_object=max(sizes.values(), default=0),
        )
    usable = counts[BACKGROUND + 1 : NEVER].sum()
    report = log.info if usable else log.warning
    report(
        f"{job.volume.name}: {usable:,} usable centres in {len(objects)} of {len(sizes)} objects."
    )
