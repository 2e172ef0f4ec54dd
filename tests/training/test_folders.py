import json

import pytest

from ffnflow.artifacts.checkpoint_folders import choose_folder
from ffnflow.artifacts.checkpoints import Checkpoints
from ffnflow.artifacts.provenance import Provenance

PROVENANCE = Provenance(1, {}, {"random_seed": 0})


def train(parent, steps, until):
    folder = choose_folder(parent, PROVENANCE, steps)
    Checkpoints(folder).save({"step": until}, {})
    return folder


def test_a_raise_that_is_taken_back_before_any_checkpoint_costs_nothing(tmp_path):
    folder = train(tmp_path, 600, until=600)
    assert choose_folder(tmp_path, PROVENANCE, 6000) == folder
    assert choose_folder(tmp_path, PROVENANCE, 600) == folder


@pytest.mark.parametrize("lowered", [600, 2000, 3000])
def test_checkpoints_of_a_longer_schedule_are_kept_but_not_used(tmp_path, caplog, lowered):
    folder = train(tmp_path, 600, until=600)
    assert train(tmp_path, 6000, until=2000) == folder
    assert train(tmp_path, lowered, until=lowered // 2) != folder
    assert f"steps (lowered from 6000 to {lowered})" in caplog.text
    assert choose_folder(tmp_path, PROVENANCE, 6000) == folder


def test_a_half_done_training_of_format_version_1_can_be_raised_but_not_lowered(tmp_path):
    (folder := tmp_path / "old").mkdir()
    start = {"format": "ffnflow training start", "format_version": 1, "steps": 600}
    (folder / "start.json").write_text(json.dumps(start | {"identity": {"random_seed": 0}}))
    Checkpoints(folder).save({"step": 300}, {})
    assert choose_folder(tmp_path, PROVENANCE, 400) != folder
    assert choose_folder(tmp_path, PROVENANCE, 6000) == folder
