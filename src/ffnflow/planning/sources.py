"""Which arrays a volume's jobs read: at its scale, and staged if they are slow to read."""

from collections.abc import Iterable
from pathlib import Path

from ffnflow import layout
from ffnflow.io.references import location, split_options, split_reference
from ffnflow.io.volumes import Volume, open_volume
from ffnflow.settings.volumes import VolumeRow


def example_name(reference: str) -> str | None:
    path = split_reference(reference)[0]
    is_example = path.stem in layout.EXAMPLE_SHAPES and path == layout.example(path.stem)
    return path.stem if is_example else None


def open_arrays(row: VolumeRow, predicted: Iterable[str]) -> dict[str, Volume]:
    """By key. `predicted` are the keys whose arrays the workflow has yet to write."""
    arrays = {}
    for key in row.references.keys() - set(predicted):
        arrays[key] = array = open_volume(reference := row.references[key])
        takes_scale = array.levels or key == "image"
        if row.scale and takes_scale and split_options(reference)[1].scale is None:
            arrays[key] = open_volume(f"{reference}[scale={row.scale}]")
    return arrays


def is_users_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_relative_to(layout.RESULTS)


def input_file(reference: str) -> Path:
    path = split_reference(reference)[0]
    return location(reference) if is_users_folder(path) else path
