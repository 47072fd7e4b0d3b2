#!/bin/bash
# Train and evaluate every combination of the listed values, shared among the tasks of an array:
#   sbatch [SBATCH FLAGS] slurm/sweep.sh forest.trees=1,5,10 forest.depth=10,12,15
#   sbatch [SBATCH FLAGS] slurm/sweep.sh sweep=fair
# The flags describe one task. See docs/cluster.md.
#SBATCH --job-name=dndfnet-sweep
#SBATCH --array=0-8
#SBATCH --nodes=1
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

first=${SLURM_ARRAY_TASK_MIN:-0} tasks=${SLURM_ARRAY_TASK_COUNT:-1}
((${SLURM_ARRAY_TASK_MAX:-0} - first + 1 == tasks)) ||
    fail "An array with gaps would leave combinations out. Give a range, as in --array=0-8."
train --multirun --part="$((${SLURM_ARRAY_TASK_ID:-0} - first))/$tasks" "$@"
