#!/bin/bash
# Train and evaluate one run, across as many time limits and preemptions as it takes:
#   sbatch [SBATCH FLAGS] slurm/train.sh [OVERRIDES]
# With neither, it is the published run. See docs/cluster.md.
#SBATCH --job-name=dndfnet-train
#SBATCH --nodes=12
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=6
#SBATCH --mem=48G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == */slurm_script ]] &&
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n '/^ *Command=/{s///p;q}')
# shellcheck source=slurm/common.sh
source "$(dirname "${script%%.sh *}")/common.sh" ||
    { echo "error: Submit this script by its path in the checkout's slurm/." >&2 && exit 1; }

train --prefer-tf32 "$@"
