"""Cuts each block's stored affinities into fragments. It needs no network."""

import numpy as np

from ffnflow.artifacts import groups
from ffnflow.geometry import negate
from ffnflow.segmentation.fragments import fragments_of
from ffnflow.segmentation.stitching import cut_watershed
from ffnflow.settings.jobs import FragmentBlockJob
from ffnflow.stages.blockwise import Blockwise, run_step
from ffnflow.stages.runner import Machine
from ffnflow.stages.sharing import Share, work_through


def fragment_blocks(job: FragmentBlockJob, machine: Machine) -> None:
    run_step(run_watershed, job, machine)


def run_watershed(work: Blockwise, machine: Machine, share: Share) -> float:
    card = work.card
    if card.task == "ffn" or work.store.is_whole:
        return 0
    machine.comm.ask_chief(work.require, "network")
    stored = groups.open_zarr_array(work.store.home / "affinities")
    offsets = [card.model.offsets[channel] for channel in card.model.shortest]

    def cut(index: int) -> None:
        seen = work.with_overlap(index)
        affinities = stored[work.local(seen)].read().result() / np.float32(255)
        fragments, nearest = fragments_of(
            affinities, card.model, card.segmentation, work.voxel_size
        )
        fragments[work.volume.excluded(seen)] = 0
        core = work.core(index).shift(negate(seen.start))
        work.write_piece(index, cut_watershed(fragments, nearest, offsets, core), {})

    journal = work.store.journal("watershed")
    return work_through(cut, len(work.blocks), "blocks", journal, machine, share)
