"""Bytes that one rank of a job needs for its input. Labels are taken to be 64-bit."""

import math
from collections.abc import Sequence

from ffnflow import layout
from ffnflow.artifacts import partitions, statistics
from ffnflow.geometry import Box, Vec3, Window
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.dense import AnyUNet, DenseNetwork
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.runs import Run
from ffnflow.settings.segmentation import GPU_BATCH_SIZE, BlockSettings
from ffnflow.volumes.headers import Header

_VOXELS_AN_EDGE = {"affinity": 300, "ffn": 5000}


def _in_block(header: Header, block: Vec3) -> int:
    return math.prod(map(min, header.label_box.shape, block))


def for_statistics(header: Header) -> int:
    return 24 * _in_block(header, statistics.BLOCK)  # this block and the last one, with masks


def for_partitions(header: Header, radius: Vec3) -> int:
    block = Box.of_shape(partitions.BLOCK).grow(radius).shape
    object_table = header.label_box.voxels // 100  # 100 bytes an object of 10,000 voxels
    return 24 * _in_block(header, block) + object_table


def for_coordinates(headers: Sequence[Header], classes: int, cap: int | None, ranks: int) -> int:
    """At worst, one class holds all voxels and the others are repeated to match."""
    voxels = sum(header.label_box.voxels for header in headers)
    return 8 * classes * min(voxels, cap or voxels) // ranks + voxels // 250


def for_examples(headers: Sequence[Header]) -> int:
    return min(10 * sum(header.label_box.voxels for header in headers), statistics.CACHE_BYTES)


def _for_weights(model: DenseNetwork) -> int:
    return 4 * model.layout.weights() if isinstance(model, AnyUNet) else 0


def for_training(run: Run) -> int:
    """Weights, gradient and Adam's two moments, and as much again for saving and sending them."""
    if run.task == "ffn":
        return 0
    window = run.model.scoring_window(run.segmentation)
    validation = for_prediction(run.model, window) if run.records.validation_steps else 0
    sizes, batches = run.model.training_window, run.backend.prefetch + 2
    image, truth = 4 * math.prod(sizes.input), 5 * run.model.outputs * math.prod(sizes.output)
    loading = (10 * image + 3 * truth) * run.backend.loaders  # a deformation's map, and copies
    waiting = (image + truth) * run.batch_size * batches
    return 8 * _for_weights(run.model) + validation + waiting + loading


def for_checkpoint(run: Run) -> int:
    """Rank 0 gathers every canvas in flight, which arrives as a pickle."""
    voxels = math.prod(run.geometry.patch) if run.task == "ffn" else 0
    return 2 * 4 * voxels * run.batch_size * run.workers


def for_evaluation(run: Run, headers: Sequence[Header]) -> int:
    total = for_examples(headers)
    if run.task == "mask":
        return total + for_prediction(run.model, run.model.scoring_window(run.segmentation))
    if run.task == "ffn" and run.trials:
        return total + max((run.model.bytes_to_flood(one.label_box) for one in headers), default=0)
    if run.task == "affinity" and (settings := run.segmentation):  # one whole volume at a time
        per_voxel = run.model.bytes_to_segment(settings)
        total += per_voxel * max((header.label_box.voxels for header in headers), default=0)
        return total + for_prediction(run.model, run.model.window(settings.tile, settings.context))
    return total


def for_prediction(model: DenseNetwork, window: Window) -> int:
    """A U-Net's finest level, where the skip, the upsampled map and their copies are all held."""
    channels = 64
    if isinstance(model, AnyUNet):
        channels = 3 * (model.layout.encoder[0][-1] + sum(model.layout.up[:1]))
    voxels = channels * math.prod(window.input) + 3 * model.outputs * math.prod(window.output)
    return 4 * voxels * window.batch_size + 5 * _for_weights(model)


def for_staging(header: Header) -> int:
    """A slab of sections and its copies, and the floats of CLAHE for one section."""
    arrays = [array for array in header.arrays.values() if array.is_slow]
    slab = max(
        layout.STAGED_SECTIONS * one.dtype.itemsize * math.prod(one.shape[1:]) for one in arrays
    )
    return 4 * slab + 60 * math.prod(header.image_shape[1:])


def for_blocks(
    run: FfnRun | AffinityRun, settings: BlockSettings, header: Header
) -> dict[str, int]:
    """By rule."""
    size, overlap = settings.sizes(run.model, header.voxel_size or (1, 1, 1))
    block = Box.of_shape(map(min, size, header.image_box.shape))
    needs = {"stitch_blocks": 32 * block.voxels}
    if run.task == "ffn":
        at_once = settings.batch_size or GPU_BATCH_SIZE
        return needs | {"segment_blocks": at_once * run.model.bytes_to_flood(block.grow(overlap))}
    method = run.segmentation
    assert method, "resolve_run() gives it one"
    network = for_prediction(run.model, run.model.window(method.tile, method.context))
    return needs | {
        "segment_blocks": network + 24 * len(run.model.channels_for(method)) * block.voxels,
        "fragment_blocks": run.model.bytes_to_segment(method) * block.grow(overlap).voxels,
    }


def for_graph(run: FfnRun | AffinityRun, header: Header) -> int:
    return 250 * header.image_box.voxels // _VOXELS_AN_EDGE[run.task]
