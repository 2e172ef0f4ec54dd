#!/bin/bash
# Runs Snakemake itself as a job, for sites that end long processes on login nodes. With the
# environment activated:
#
#   sbatch [--account=… --partition=… --time=…] slurm/snakemake.sbatch [CONFIG] [Snakemake options]
#
#SBATCH --job-name=ffnflow-snakemake
#SBATCH --time=24:00:00
#SBATCH --cpus-per-task=1
#SBATCH --mem=1500
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

ffnflow run "$@" --profile slurm &
snakemake=$!

# KILL, because a gentler signal would cancel the jobs now. They work on while this one waits in
# the queue, and the next Snakemake takes over from their checkpoints.
trap 'kill -KILL "$snakemake"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$snakemake"
