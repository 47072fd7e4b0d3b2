#!/bin/bash
# Submit the stages of a study, by default the paper's table 2, as jobs that wait for each other:
#   slurm/reproduce.sh [--SBATCH-FLAG=VALUE...] data.root=DIR run_dir=STUDY study.gpu_hours=2000
# It needs no sbatch before it. The same command continues the study. See docs/reproducing.md.

script=$0
[[ $0 == */slurm_script ]] && { echo "error: Run reproduce.sh without sbatch." >&2 && exit 1; }
# shellcheck source=slurm/common.sh
source "$(dirname "$script")/common.sh" || exit

named='' stored=''
for argument; do
    case $argument in
        study=*) named=yes ;;
        run_dir=*) stored=${argument#*=}/study.json ;;
    esac
done
defaults=()
if [[ $named || ! -e $stored ]]; then # a study that exists has its own file and data
    defaults=(study=table2 ${DNDFNET_DATA:+"data.root=$DNDFNET_DATA"})
fi
exec "$python" "$checkout/train.py" --submit="$checkout/slurm" "${defaults[@]}" "$@"
