"""On a real SLURM: which jobs are queued again, and that they go on."""

import re

from cluster import QUICK_POLLS, checkout, log_of, prepared
from saved_models import arrays_of, edge_finder, in_blocks
from support import BIN, assert_same_arrays, wait_for

from ffnflow import layout


def test_blocks_on_several_jobs_outlast_a_kill(project, neurites, slurm):
    model = edge_finder(project.folder / "model")
    calm = in_blocks(model, neurites, project.folder / "calm.zarr", block=(8, 9, 10))
    project.set(volumes=[{"name": "new", "role": "predict", "image": f"{neurites}:raw"}])
    project.set(runs__tiny={"task": "affinity", "steps": 0, "init_from": "model"})
    project.set(segmentation={"runs": ["tiny"], "jobs": 2, "block": [8, 9, 10]})
    checkout(project).do("choose_held_out", "adopt_model", "evaluate_model")
    output = project.folder / "results/segmentations/tiny/new.zarr"
    with slurm.snakemake(project, "predict", *QUICK_POLLS) as snakemake:
        journals = "*/.work/network/done-*"
        [journal, *_] = wait_for(
            lambda: list(layout.unfinished(output).glob(journals)), "a block", snakemake, 400
        )
        share = journal.name.split("-")[1]
        wait_for(journal.read_bytes, "its entry")
        [job] = slurm.jobs(project, f"segment_blocks_wildcards_tiny_new_{share}")
        slurm("scancel", "--signal=KILL", job["JobId"])
        assert snakemake.wait(600) == 0
    assert_same_arrays(arrays_of(output), calm)
    assert len(slurm.jobs(project, "segment_blocks")) == 3
    log = (project.folder / f"results/logs/segment_blocks/tiny/new/{share}.log").read_text()
    assert int(re.findall(r"(\d+) of 56 blocks to go", log)[-1]) < 56
    for job in slurm.jobs(project):
        assert ("TresPerNode" in job) == ("segment_blocks" in job["Comment"])


JOIN_AND_DIE = """
import os, signal, time
from ffnflow.runtime.comm import connect
time.sleep(os.environ["SLURM_PROCID"] == "0")  # in stale memory, a late rank loses messages
comm = connect()
print("joined", flush=True)
comm.barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_users_job_starts_mpi_again_after_a_kill_and_a_requeue(project, slurm):
    (project.folder / "job.py").write_text(JOIN_AND_DIE)
    launch = f"srun --mpi=pmi2 --kill-on-bad-exit=1 --output=rank%t {BIN}/python job.py"
    options = ["--parsable", "--requeue", "--nodes=1", "--ntasks=2", "--open-mode=append"]
    job = slurm("sbatch", *options, f"--wrap={launch}", cwd=project.folder).strip()
    wait_for(lambda: slurm.state(project) == "FAILED", "the first kill")
    slurm("scontrol", "requeue", job)
    slurm.hasten_requeue(project, job)
    wait_for(lambda: slurm.state(project) == "FAILED", "the second kill")
    said = (project.folder / "rank0").read_text()
    assert said.count("joined") == 2, said


def test_a_job_that_cannot_succeed_is_not_queued_again(project, slurm):
    prepared(project.set(allow_cpu=False))
    with slurm.snakemake(project, "train", *QUICK_POLLS) as snakemake:
        assert snakemake.wait(300) == 1
    assert "given a GPU, but TensorFlow sees none" in log_of(project)
    assert len(slurm.jobs(project)) == 1


def test_snakemake_as_a_job_carries_on_past_its_time_limit(project, slurm):
    checkout(project).do("compute_partitions")
    script = ["slurm/snakemake.sbatch", "config/config.yaml", "coordinates", *QUICK_POLLS]
    job = slurm("sbatch", "--parsable", *script, cwd=project.folder).strip()
    wait_for(lambda: slurm.jobs(project, "build_coordinates"), "its first job")
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.hasten_requeue(project, job)
    wait_for(lambda: slurm.state(project) not in ("PENDING", "RUNNING", "COMPLETING"), "its end")
    assert slurm.state(project) == "COMPLETED", (project.folder / f"slurm-{job}.out").read_text()
    assert slurm.jobs(project)[0]["Restarts"] == "1"
    assert list(project.folder.glob("results/coordinates/*/manifest.json"))
