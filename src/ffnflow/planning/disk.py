"""Roughly the bytes that a job leaves on the disk."""

from ffnflow.planning.plan import Plan
from ffnflow.settings import jobs
from ffnflow.settings.dense import AnyUNet
from ffnflow.settings.networks import BuiltInNetwork, MultiscaleNetwork
from ffnflow.settings.runs import Run
from ffnflow.volumes.headers import Header

# For each voxel or record, compressed.
_CLASSES, _SEGMENTS, _AFFINITIES, _PROBABILITY, _RECORD = 0.05, 0.3, 2.5, 3.5, 12
_FOR_A_WEIGHT = 16  # in a checkpoint: itself, its average and Adam's two moments


def _weights(run: Run) -> int:
    """0 for a user's own network."""
    model = run.model
    if isinstance(model, MultiscaleNetwork):
        return 27 * model.features**2 * (37 + 32 * model.depth)
    if isinstance(model, BuiltInNetwork):
        return 27 * model.features**2 * 2 * model.depth
    return model.layout.weights() if isinstance(model, AnyUNet) else 0


def _staged(header: Header) -> int:
    sizes = (one.dtype.itemsize for one in header.arrays.values() if one.is_slow)
    return header.image_box.voxels * sum(sizes)


def bytes_written(job: jobs.Job, plan: Plan) -> float:
    match job:
        case jobs.StagingJob():
            return _staged(plan.headers[job.label])
        case jobs.PartitionJob():
            return _CLASSES * plan.headers[job.volume.name].label_box.voxels
        case jobs.CoordinateJob():
            voxels = sum(plan.headers[name].label_box.voxels for name in job.partitions)
            classes = len(plan.config.partitions.thresholds) + 1
            return _RECORD * min(classes * (job.rules.max_per_class or voxels), 2 * voxels)
        case jobs.TrainJob():
            return _FOR_A_WEIGHT * _weights(job.run) * (job.run.records.keep_recent or 100)
        case jobs.PredictJob():
            channels = getattr(plan.runs[job.label.split("/")[0]].model, "classes", 0)
            each = _CLASSES + _PROBABILITY * channels * job.settings.probabilities
            return each * plan.headers[job.volume.name].image_box.voxels
        case jobs.StitchJob():
            has_affinities = plan.runs[job.label.split("/")[0]].task == "affinity"
            each = _SEGMENTS + _AFFINITIES * has_affinities
            return each * plan.headers[job.volume.name].image_box.voxels
    return 0
