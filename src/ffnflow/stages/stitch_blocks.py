"""Joins the blocks' graphs, and writes the volumes by their global ids. It needs no network."""

from pathlib import Path

from ffnflow.artifacts.atomic import write_text
from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import StitchJob
from ffnflow.stages.applying import driver_of


def stitch_blocks(job: StitchJob, machine: Machine) -> list[Path]:
    driver = driver_of(job, machine)
    # Forced by itself, it finds no new blocks, and can only write the labels again.
    driver.output.redo &= machine.comm.ask_chief((driver.output.work / "pieces").exists)
    driver.finish(relabel=job.force)
    driver.announce()
    machine.comm.ask_chief(write_text, job.outputs[0], "")
    return [job.path]
