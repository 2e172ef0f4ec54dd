"""The shipped profile on a real SLURM: two nodes on loopback, with two fake GPUs each."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest
import yaml
from saved_models import arrays_of, edge_finder, in_blocks
from support import BIN, PREPARE, ROOT, Project, assert_same_arrays, run, wait_for

from ffnflow import layout
from ffnflow.artifacts.checkpoints import Checkpoints
from ffnflow.volumes.volume import open_volume

QUICK_POLLS = ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {
            "SLURM_TEST_DIR": str(folder),
            "SLURM_TEST_PORT": str(free_ports(3)),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{folder}/bin:{BIN}:{os.environ['PATH']}",
        }

    def __call__(self, *command, **options):
        return run(*command, env=self.env, **options)

    def jobs(self, project, rule=""):
        """What SLURM knows of the project's jobs, oldest first."""
        lines = self("scontrol", "--oneliner", "show", "jobs").splitlines()
        jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
        mine = [job for job in jobs if job.get("WorkDir") == str(project.folder)]
        return sorted(
            (job for job in mine if rule in job.get("Comment", "")),
            key=lambda job: int(job["JobId"]),
        )

    def state(self, project):
        """Of the project's first job."""
        return self.jobs(project)[0]["JobState"]

    def hasten_requeue(self, project, job):
        """SLURM would wait two minutes before it starts the job again."""
        wait_for(lambda: self.state(project) == "PENDING", "the requeue")
        self("scontrol", "update", f"JobId={job}", "StartTime=now+3")

    @contextmanager
    def snakemake(self, project, *options):
        """Yields the running process. Its output is in `snakemake.log`."""
        command = ["snakemake", "--profile", "slurm", *options]
        with (project.folder / "snakemake.log").open("a") as log:
            process = subprocess.Popen(
                command, cwd=project.folder, env=self.env, stdout=log, stderr=log
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(log_of(project))


def free_ports(count):
    for first in range(26817, 27817, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("No free ports.")


@pytest.fixture(scope="module")
def slurm():
    if not all(Path("/usr/sbin", daemon).exists() for daemon in ("slurmctld", "slurmd", "munged")):
        pytest.skip("SLURM is not installed; Debian's package is slurm-wlm.")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:  # short, for munge's socket
        os.chmod(folder, 0o755)
        cluster, script = Slurm(Path(folder)), ROOT / "tests/slurm_cluster.sh"
        subprocess.run([script, "start"], env=cluster.env, check=True)
        yield cluster
        subprocess.run([script, "stop"], env=cluster.env, check=True)


def checkout(project, **site):
    """Make the project's folder look like a checkout with its own config/config.yaml."""
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, project.folder / name)
    for name in ("Snakefile", "slurm"):
        shutil.copy(ROOT / name, project.folder, follow_symlinks=False)
    if site:
        (project.folder / "slurm/site.yaml").write_text(yaml.safe_dump(site))
    (project.folder / "config").mkdir()
    project.set(allow_cpu=project.config.get("allow_cpu", True))  # the GPUs are fake
    (project.folder / project.write()).rename(project.folder / "config/config.yaml")
    return project


def log_of(project):
    return (project.folder / "snakemake.log").read_text()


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


class Trainer:
    """Finds each new job of a training once it has saved a checkpoint of its own."""

    def __init__(self, project):
        self.project, self.job = project, None

    def checkpoints(self):
        folders = self.project.path("checkpoints").glob("*")
        return next((Checkpoints(folder).steps() for folder in folders), None) or [0]

    def next_job(self):
        def holder():
            lock = self.project.path("trainer.lock")
            found = re.fullmatch(
                r"process (\d+) .* job (\d+)", lock.read_text() if lock.exists() else ""
            )
            return found if found and found[2] != self.job else None

        found = wait_for(holder, "the next job", seconds=240)
        self.pid, self.job, start = int(found[1]), found[2], self.checkpoints()[-1]
        wait_for(lambda: self.checkpoints()[-1] > start, "progress", seconds=240)
        return self.job

    @contextmanager
    def paused(self):
        """So that the training cannot finish before a slow fault arrives."""
        os.kill(self.pid, signal.SIGSTOP)
        yield
        with suppress(ProcessLookupError):  # SLURM sends a CONT of its own before each signal
            os.kill(self.pid, signal.SIGCONT)

    def stop_in_a_write(self):
        def writing():
            os.kill(self.pid, signal.SIGSTOP)
            wait_for(
                lambda: "\nState:\tT" in Path(f"/proc/{self.pid}/status").read_text(), "a stop"
            )
            if list(self.project.path("checkpoints").glob("*/.step-*.partial")):
                return True
            return os.kill(self.pid, signal.SIGCONT)

        wait_for(writing, "a checkpoint write")


def prepared(project, **site):
    """Everything before the training is done already, which saves a minute in the queue."""
    checkout(project, **site).do(*PREPARE)
    return project


def long_run(project, workers):
    records = {"checkpoint_steps": 2, "curve_steps": 7, "keep_recent": 2}
    project.set_run(backend__intra_threads=1)  # threads change the order of sums
    return project.set_run(
        steps=400, workers=workers, records=records, optimizer__learning_rate=0.01
    )


def assert_undisturbed(project, calm):
    assert_same_arrays(project.weights(), calm.weights(), 1e-6)
    ours, theirs = (
        pd.read_csv(one.path("curve.csv")).drop(columns="seconds") for one in (project, calm)
    )
    assert ours.step.tolist() == [*range(7, 400, 7), 400]
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)
    assert not list(project.path("checkpoints").glob("*/.*.partial"))


def test_two_workers_outlast_time_limits_a_cancel_and_a_killed_rank(project, neurites, slurm):
    calm = long_run(Project(project.folder / "calm", neurites), workers=2)
    calm.do(*PREPARE).command("train", ranks=2)
    site = {"retries": 1, "gpu_option": "gpus", "gpu_type": "fake"}
    trainer = Trainer(prepared(long_run(project, workers=2), **site))
    with slurm.snakemake(project, "train", *QUICK_POLLS) as snakemake:
        job = trainer.next_job()
        config = project.folder / "config/config.yaml"  # an edit must not reach the later jobs
        config.write_text(config.read_text().replace("learning_rate: 0.01", "learning_rate: 0.5"))
        with trainer.paused():  # SLURM looks at time limits every 30 s
            slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
            wait_for(lambda: not Path(f"/proc/{trainer.pid}").exists(), "the warning")
        slurm("scancel", "--signal=USR1", trainer.next_job())  # the same warning, without the wait
        slurm("scancel", trainer.next_job())
        trainer.next_job()
        os.kill(trainer.pid, signal.SIGKILL)
        assert snakemake.wait(600) == 0
    assert_undisturbed(project, calm)
    assert log_of(project).count("Stopped on a signal") == 3
    memory = [job["MinMemoryNode"] for job in slurm.jobs(project, "train_model")]
    assert memory == [memory[0]] * 4 + ["8000M"]  # raised by the kill alone, up to a node's all


def test_one_worker_outlasts_a_killed_snakemake_a_torn_write_and_preemption(
    project, neurites, slurm
):
    calm = long_run(Project(project.folder / "calm", neurites), workers=1).train()
    trainer = Trainer(prepared(long_run(project, workers=1)))
    with slurm.snakemake(project, "train", *QUICK_POLLS):
        trainer.next_job()
        os.kill(trainer.pid, signal.SIGSTOP)
    with slurm.snakemake(project, "train", *QUICK_POLLS) as snakemake:
        trainer.next_job()
        trainer.stop_in_a_write()
        os.kill(trainer.pid, signal.SIGKILL)
        trainer.next_job()
        with trainer.paused():
            slurm(
                "sbatch",
                "--partition=urgent",
                "--nodes=2",
                "--exclusive",
                "--output=/dev/null",
                "--wrap=true",
            )
            wait_for(
                lambda: slurm.jobs(project)[-1].get("PreemptTime", "None") != "None", "preemption"
            )
        assert snakemake.wait(600) == 0
    assert_undisturbed(project, calm)
    assert "jobs that a killed Snakemake left" in log_of(project)
    states = [job["JobState"] for job in slurm.jobs(project)]
    # The third saves and exits within its grace time, and SLURM may note either cause.
    assert states[:2] + states[3:] == ["CANCELLED", "FAILED", "COMPLETED"]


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


def test_the_doctor_in_a_job(project, slurm):
    said = slurm("ffnflow", "doctor", "--profile=slurm", cwd=checkout(project).folder, status=2)
    assert re.findall(r"^ok +(\w+)", said, re.MULTILINE) == ["TensorFlow", "MPI", "Horovod"]
    assert "FAILED  GPUs: TensorFlow sees none, though the job was given one" in said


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
