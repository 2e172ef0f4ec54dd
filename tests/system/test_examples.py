"""Each config in config/examples that needs no download, with a few steps."""

import json
import shutil

import pytest
from support import PREPARE, ROOT, Project

from ffnflow.settings.yaml_files import read_yaml

EXAMPLES = ROOT / "config/examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the volumes are generated once."""
    return tmp_path_factory.mktemp("examples")


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in EXAMPLES.glob("*.yaml") if "data/" not in path.read_text())
)
def test_example(folder, name):
    project = Project(folder, "")
    project.config = read_yaml(EXAMPLES / f"{name}.yaml")
    project.set(evaluation__patches=4, coordinates__max_per_class=20)
    for run in project.config["runs"].values():
        run["steps"] = min(run["steps"], 9)
    shutil.copy(EXAMPLES / "my_networks.py", folder)
    (folder / "results/report.html").unlink(missing_ok=True)  # that of the example before
    if name in ("adaptation", "parameter_server"):  # these need the DAG, or several ranks
        project.command("run")
    else:
        project.do("make_example", *PREPARE, "train_model", "evaluate_model", "write_report")
    summary = json.loads((folder / "results/summary.json").read_text())["runs"]
    assert {run: figures["steps"] for run, figures in summary.items()} == {
        run: settings["steps"] for run, settings in project.config["runs"].items()
    }
    assert all(figures["validation"]["patch_loss"] > 0 for figures in summary.values())
