"""The shipped profile on a real SLURM."""

import re

from cluster import QUICK_POLLS, checkout, prepared
from support import Project, assert_same_arrays

from ffnflow.volumes.volume import open_volume


def test_the_whole_workflow_with_the_profile_as_shipped(project, slurm):
    tiny = project.config["runs"].pop("tiny")
    for workers in (1, 2, 4):
        project.set(
            **{f"runs__w{workers}": {**tiny, "workers": workers, "batch_size": 4 // workers}}
        )
    project.set(runs__served={**tiny, "workers": 2, "backend": {"name": "parameter_server"}})
    with slurm.snakemake(checkout(project)) as snakemake:
        assert snakemake.wait(1200) == 0

    summary = project.summary()
    assert [summary[name]["backend"] for name in ("w1", "w2", "w4")] == [
        "single",
        "horovod",
        "horovod",
    ]
    [served] = slurm.jobs(project, "train_model_wildcards_served")
    assert (served["NumTasks"], served["TresPerNode"]) == ("3", "gres:gpu:2")
    assert summary["served"]["backend"] == "parameter_server"
    [coordinates] = slurm.jobs(project, "build_coordinates")
    assert (coordinates["NodeList"], coordinates["NumTasks"]) == ("n[1-2]", "2")
    for workers, nodes in ((1, 1), (2, 1), (4, 2)):
        [job] = slurm.jobs(project, f"train_model_wildcards_w{workers}")
        assert (int(job["NumNodes"]), int(job["NumTasks"])) == (nodes, workers)
        log = (project.folder / f"results/logs/train_model/w{workers}.log").read_text()
        granted = re.findall(r"Rank \d+: (n\d), CUDA_VISIBLE_DEVICES=([\d,]+)", log)
        assert (
            len(granted)
            == len({(node, gpu) for node, gpus in granted for gpu in gpus.split(",")})
            == workers
        )
        assert_same_arrays(project.weights(f"w{workers}"), project.weights("w1"), 1e-5)
    assert {job["TresPerNode"] for job in slurm.jobs(project, "evaluate_model")} == {"gres:gpu:1"}
    assert not any("TresPerNode" in job for job in slurm.jobs(project, "compute_partitions"))
    assert not slurm.jobs(project, "write_report")
    assert "Nothing to be done" in slurm(
        "snakemake", "--profile", "slurm", "-n", cwd=project.folder
    )


def test_masks_and_affinities_on_two_ranks(project, tissue, slurm):
    masks = Project(project.folder, tissue).with_mask_run(tissue, workers=2).config
    new = {"name": "new", "role": "predict", "image": f"{tissue}:raw", "box": "0:4,:,:"}
    project.with_affinity_run().set_run(workers=2, records__snapshot_steps=6)
    project.config["volumes"] += [masks["volumes"][0] | {"name": "painted"}, new]
    project.set(runs__tissue=masks["runs"]["tiny"], segmentation={"ranks": 2, "tile": [2, 36, 40]})
    prepared(project.set_run("tissue", sampling__volumes=["painted"]))
    with slurm.snakemake(project, *QUICK_POLLS) as snakemake:
        assert snakemake.wait(900) == 0
    summary = project.summary()
    assert summary["tissue"]["backend"] == summary["tiny"]["backend"] == "horovod"
    assert summary["tiny"]["validation"]["coverage"] == 1
    [job] = slurm.jobs(project, "predict_volume")
    assert (job["NumTasks"], job["TresPerNode"]) == ("2", "gres:gpu:2")
    assert open_volume(f"{project.folder}/results/predictions/tissue/new.zarr").shape == (4, 36, 40)


def test_the_doctor_in_a_job(project, slurm):
    said = slurm("ffnflow", "doctor", "--profile=slurm", cwd=checkout(project).folder, status=2)
    assert re.findall(r"^ok +(\w+)", said, re.MULTILINE) == ["TensorFlow", "MPI", "Horovod"]
    assert "FAILED  GPUs: TensorFlow sees none, though the job was given one" in said
