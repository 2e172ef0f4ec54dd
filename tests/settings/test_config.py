import runpy

import h5py
import numpy as np
import pytest
from support import ROOT, write_volume

from ffnflow.errors import UserError
from ffnflow.settings.config import parse_config
from ffnflow.settings.yaml_files import read_yaml


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"volume": []}, "unknown key 'volume'. Did you mean 'volumes'"),
        ({"runs__tiny__step": 3}, "runs.tiny: unknown key 'step'. Did you mean 'steps'"),
        (
            {"runs__tiny__model__dept": 3},
            "runs.tiny.model: unknown key 'dept'. Did you mean 'depth'",
        ),
        ({"runs__tiny__model__network": "multi"}, "Did you mean 'multiscale'"),
        (
            {"runs__tiny__model__fov": [7, 8, 9]},
            r"runs.tiny.model.fov: found \[7, 8, 9\].*\[7, 9, 9\]",
        ),
        ({"runs__tiny__model__fov": [7, 9]}, "three numbers"),
        ({"runs__tiny__model__deltas": [4, 2, 2]}, r"model.deltas.*at most \[3, 4, 4\]"),
        ({"runs__tiny__steps": "many"}, "runs.tiny.steps: found 'many'"),
        ({"runs__tiny__task": "fnn"}, "runs.tiny: task: found 'fnn'.*'ffn'"),
        ({"runs__tiny__augment__permute": ["z", "x"]}, "augment.permute: the axes z, x differ"),
        ({"runs__tiny__sampling__move_threshold": 0.99}, "at most init_activation"),
        ({"runs__tiny__workers": 2, "runs__tiny__backend__name": "single"}, "cannot run 2 workers"),
        ({"runs__a/b": {}}, "runs.a/b: found 'a/b'"),
        ({"coordinates__margin": 2}, r"coordinates.margin.*reads \[4, 6, 6\]"),
        ({"partitions__thresholds": [0.5, 0.1]}, "ascending"),
        ({"partitions__ids": {"aa": [1]}}, "no labelled volume 'aa'. Did you mean 'a'"),
        ({"volumes__0__ignore_ids": [720575940600000001.0]}, "has been rounded"),
        ({"volumes__1__name": "a"}, "used twice"),
        ({"volumes__0__role": "test"}, "none has `role: train`"),
        ({"volumes__0__labels": None}, r"volumes\[0\]: a train volume needs labels"),
        ({"volumes__0__box": "0-30"}, r"volumes\[0\].box: found '0-30'"),
        ({"volumes__1__image": "gone.h5:raw"}, "Volume 'b': gone.h5 does not exist"),
        (
            {"volumes__1__box": "50:,:,:"},
            r"'b' \(6×36×40\) is too small.*needs 9×13×13.*\[3, 9, 9\]",
        ),
        ({"runs__tiny__backend": {"name": "horovod", "start_delay": 5}}, "would stall them all"),
        ({"runs__tiny__model__adaptive_norm": True}, "adaptive_norm: .*`norm: batch`"),
        ({"runs__tiny__model__membrane": True}, "give these volumes a `membrane`: a, b"),
        ({"runs__tiny__model__output_fov": 9}, r"output_fov: .*at most \[7, 9, 9\]"),
        ({"runs__tiny__model": {"network": "gone.nets:build"}}, "gone is neither installed nor in"),
        ({"runs__tiny__model__network": "tracer"}, r"2-D; use \[1, 9, 9\]"),
        ({"runs__tiny__model": {"network": "tracer", "attention_block": 9}}, "not below"),
        ({"runs__tiny__loss__name": "ssim"}, "ssim needs an output of 11"),
        ({"runs__tiny__loss__name": "ot"}, "ot is for 2-D networks"),
        ({"runs__tiny__loss__name": "patchgan"}, "patchgan needs a schedule"),
        ({"runs__tiny__loss": {"name": "patchgan", "adversary": {}}}, "exactly one of"),
        ({"runs__tiny__loss__adversary": {"update_every": 2}}, "has no adversary"),
        ({"runs__tiny__steps": 0}, "needs init_from"),
        ({"runs__tiny__init_from": "tiny"}, "circle: tiny → tiny"),
        ({"runs__more__init_from": "tinny"}, "neither a run nor a folder.*Did you mean 'tiny'"),
        ({"runs__more": {"init_from": "tiny", "model": {"depth": 3}}}, "weights of tiny need 2"),
        (
            {"runs__more": {"init_from": "tiny", "optimizer": {"trainable": "norm_statistics"}}},
            "refits batch norm",
        ),
        (
            {"runs__tiny__records__validation_steps": 5, "volumes__1__role": "test"},
            "needs a validation",
        ),
        ({"runs__tiny__records__profile_steps": [5, 5]}, "a later stop"),
        ({"volumes": "gone.tsv"}, "cannot read the table gone.tsv"),
    ],
)
def test_mistakes_name_the_key_the_value_and_the_cure(project, changes, message):
    with pytest.raises(UserError, match=message):
        project.set(**changes).plan()


def test_numbers_that_yaml_reads_as_text_are_numbers(project):
    run = parse_config(project.set_run(optimizer__learning_rate="2e-3").config).runs["tiny"]
    assert run.optimizer.learning_rate == 0.002


@pytest.mark.parametrize(
    ("voxel_size", "fov", "deltas"),
    [
        ((8, 8, 8), (33, 33, 33), (8, 8, 8)),
        ((30, 6, 6), (17, 33, 33), (4, 8, 8)),
        ((40, 4, 4), (9, 33, 33), (2, 8, 8)),
    ],
)
def test_the_default_network_is_the_standard_one_with_sizes_to_suit_the_voxels(
    project, voxel_size, fov, deltas
):
    with h5py.File(path := project.folder / "v.h5", "w") as file:
        file.create_dataset("v", (70, 70, 70), "u1")[0, 0, 0] = 1
        file["v"].attrs["resolution"] = voxel_size
    row = {"name": "a", "role": "train", "image": str(path), "labels": str(path)}
    model = (
        project.set(volumes=[row]).set_run(model={}).plan().job("train_model", "tiny").job.run.model
    )
    assert (model.network, model.depth, model.features) == ("standard", 12, 32)
    assert (model.fov, model.deltas) == (fov, deltas)


def test_runs_of_equal_geometry_share_their_coordinates(project):
    tiny = project.config["runs"]["tiny"]
    project.set(
        runs__deeper={**tiny, "model": {**tiny["model"], "depth": 3}},
        runs__roaming={**tiny, "sampling": {"policy": "max_pred_moves"}},
        runs__own={**tiny, "coordinates": {"include_background": True}},
    )
    plan = project.plan()
    manifests = {
        name: plan.job("train_model", name).job.manifest.parent.name for name in plan.config.runs
    }
    assert manifests["tiny"] == manifests["deeper"] == "radius-4x6x6_margin-4x6x6"
    assert manifests["roaming"] == "radius-4x6x6_margin-5x8x8"
    rules = plan.job("build_coordinates", manifests["own"]).job.rules
    assert (rules.include_background, rules.max_per_class) == (True, 40)
    assert (
        len(plan.labels("build_coordinates")) == 3 and len(plan.labels("compute_partitions")) == 2
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert parse_config(read_yaml(path)).runs


def test_the_schema_and_the_reference_page_are_current():
    generated_files = runpy.run_path(str(ROOT / "docs/make_reference.py"))["generated_files"]
    for name, text in generated_files().items():
        assert (ROOT / name).read_text() == text, "Run `make reference`."


def test_a_worker_that_would_never_start_is_a_warning(project):
    project.set_run(workers=3, backend={"name": "parameter_server", "start_delay": 6})
    assert any("ends before its last worker starts" in line for line in project.plan().warnings)


@pytest.mark.parametrize(
    ("shape", "voxel_size", "message"),
    [
        ((40, 40, 40), 10, r"needs 49×49×49.*\[25, 25, 25\]"),
        ((12, 256, 256), [40, 4, 4], "needs 13×49×49"),
    ],
)
def test_a_volume_that_is_small_for_the_default_sizes(project, shape, voxel_size, message):
    path = str(write_volume(project.folder / "v.h5", v=np.ones(shape, "u1")))
    row = {"name": "a", "role": "train", "image": path, "labels": path, "voxel_size": voxel_size}
    with pytest.raises(UserError, match=message):
        project.set(volumes=[row]).set_run(model={}).plan()
