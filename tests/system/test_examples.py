"""Each config in config/examples that needs no download, with a few steps."""

import json
import shutil

import pytest
from support import ROOT, Project

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.artifacts.models import read_weights
from ffnflow.models import weights
from ffnflow.settings.yaml_files import read_yaml

EXAMPLES = ROOT / "config/examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the volumes are generated once."""
    return tmp_path_factory.mktemp("examples")


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in EXAMPLES.glob("*.yaml") if "data/" not in path.read_text())
)
def test_example(folder, name, monkeypatch):
    project = Project(folder, "")
    project.config = read_yaml(EXAMPLES / f"{name}.yaml")
    project.set(evaluation__patches=4, coordinates__max_per_class=20)
    for run in project.config["runs"].values():
        run["steps"] = min(run["steps"], 9)
    shutil.copy(EXAMPLES / "my_networks.py", folder)
    if name == "parameter_server":  # on several ranks
        project.command("run")
    else:
        project.update()
    summary = json.loads((folder / "results/summary.json").read_text())["runs"]
    assert {run: figures["steps"] for run, figures in summary.items()} == {
        run: settings["steps"] for run, settings in project.config["runs"].items()
    }
    monkeypatch.chdir(folder)
    for run, planned in project.plan().runs.items():
        if planned.initial_model:
            before = read_weights(planned.initial_model)
        else:
            before = weights.values(planned.task.trainable().parts[MAIN_PART].network.weights)
        after = read_weights(project.path("model", run))
        has_learnt = any((after[key] != before[key]).any() for key in before)
        assert has_learnt == (summary[run]["steps"] > 0), run
        assert summary[run]["validation"]["patches"] == 4
