#!/bin/bash
# Try a run on a short allocation: every start-up check, early and late steps, and its hours.
#   sbatch [SBATCH FLAGS] slurm/check.sh [OVERRIDES]
# Give it the flags and overrides that train.sh will get. See docs/cluster.md.
#SBATCH --job-name=dndfnet-check
#SBATCH --nodes=12
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=6
#SBATCH --mem=48G
#SBATCH --time=15:00

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == */slurm_script ]] &&
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n '/^ *Command=/{s///p;q}')
# shellcheck source=slurm/common.sh
source "$(dirname "${script%%.sh *}")/common.sh" ||
    { echo "error: Submit this script by its path in the checkout's slurm/." >&2 && exit 1; }

choose_settings "$@"
in_batch_job || fail "Nothing was submitted: put sbatch before this command."
lay_out_ranks || exit
srun "${layout[@]}" "$python" "$checkout/train.py" --check --prefer-tf32 "${settings[@]}"
