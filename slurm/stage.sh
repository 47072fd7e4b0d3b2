#!/bin/bash
# One job of a study. reproduce.sh submits it, with all its resources, as:
#   stage.sh STUDY STAGE JOBS, or stage.sh STUDY report DEVICE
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

in_batch_job || fail "Nothing was submitted: slurm/reproduce.sh does that."
[[ $2 == report ]] && run_ranks "$checkout/eval.py" "run=$1" "device=$3"
settings=("run_dir=$1" --stage="$2" --part="${SLURM_ARRAY_TASK_ID:-0}/$3")
# The site's folder is read here, since it may depend on the job. The study's own wins.
if [[ ${DNDFNET_STAGE_DIR-} ]] && ! grep -q '"data.stage_dir":' "$1/study.json"; then
    settings+=("data.stage_dir=$DNDFNET_STAGE_DIR")
fi
run_ranks "$checkout/train.py" "${settings[@]}"
