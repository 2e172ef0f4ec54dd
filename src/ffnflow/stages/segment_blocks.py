"""The network's part of a blockwise segmentation: flood filling, or predicting affinities."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from ffnflow.artifacts import groups
from ffnflow.artifacts.models import AffinityCard, FfnCard
from ffnflow.artifacts.statistics import sampled
from ffnflow.geometry import Vec3, negate, vec3
from ffnflow.runtime.devices import claim_device, has_gpu
from ffnflow.runtime.team import form_team
from ffnflow.segmentation.stitching import cut_flooded
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.jobs import NetworkBlockJob
from ffnflow.settings.segmentation import GPU_BATCH_SIZE
from ffnflow.settings.training import BackendSettings
from ffnflow.stages.blockwise import Blockwise, run_step
from ffnflow.stages.flood_segmenter import FloodSegmenter
from ffnflow.stages.image import Image
from ffnflow.stages.predictor import Predictor
from ffnflow.stages.runner import Machine
from ffnflow.stages.segmenter import Subject
from ffnflow.stages.sharing import GivenUp, Share, work_through
from ffnflow.tasks.ffn.flood_network import flood_network


def segment_blocks(job: NetworkBlockJob, machine: Machine) -> None:
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    run_step(run_network, job, machine)


def blocks_at_once(work: Blockwise) -> int:
    if work.card.task != "ffn" or work.card.model.adaptive_norm:  # that would mix their statistics
        return 1
    return work.batch_size or (GPU_BATCH_SIZE if has_gpu() else 1)


def run_network(work: Blockwise, machine: Machine, share: Share) -> float:
    if work.store.is_whole:
        return 0
    card, journal = work.card, work.store.journal("network")
    do = _flooder(work, card, machine) if card.task == "ffn" else _predictor(work, card)
    return work_through(
        do, len(work.blocks), "blocks", journal, machine, share, blocks_at_once(work)
    )


def _flooder(work: Blockwise, card: FfnCard, machine: Machine) -> Callable[[int], None]:
    statistics = machine.comm.ask_chief(sampled, work.volume.source)
    subject = Subject(statistics.seen_by(card.normalisation, card.model.membrane).open(), card)
    geometry = FfnRun(model=card.model).geometry
    network = flood_network(card.model, geometry, work.weights, batch_size=blocks_at_once(work))

    def unless_stopped(image: np.ndarray, canvas: np.ndarray) -> np.ndarray:
        if machine.stop_request.is_set():  # a block may take longer than the warning gives
            raise GivenUp
        return network(image, canvas)

    def flood(index: int) -> None:
        seen = work.with_overlap(index)
        graph = FloodSegmenter(card, subject.part(seen), work.weights, None, unless_stopped).graph()
        core = work.core(index).shift(negate(seen.start))
        work.write_piece(index, cut_flooded(graph.fragments, graph.edge_table, core), graph.tally)

    return flood


def even_tile(work: Blockwise, card: AffinityCard) -> Vec3:
    """At most the model's own, and such that the last tile of a block is not mostly wasted."""
    tiles = np.ceil(np.divide(work.blocks.size, card.segmentation.tile or card.model.usual_tile))
    return vec3(np.ceil(work.blocks.size / tiles))


def _predictor(work: Blockwise, card: AffinityCard) -> Callable[[int], None]:
    channels = card.model.channels_for(card.segmentation)
    settings = card.segmentation.model_copy(update={"tile": even_tile(work, card)})
    image = Image(work.volume.source, card)
    predictor = Predictor(card, work.weights, image, work.box, settings, channels)
    offsets = [card.model.offsets[channel] for channel in channels]
    stored = work.array(work.store.home / "affinities", "uint8", len(channels), offsets=offsets)

    def predict(index: int) -> None:
        core = work.core(index)
        affinities = np.rint(255 * expit(predictor(core))).astype(np.uint8)
        affinities[work.volume.excluded(core)] = 0
        groups.write_zarr(stored[work.local(core)], affinities, work.store.output)

    return predict
