#!/bin/bash
# The real Python, but at the job's first start rank 1 waits for Slurm's warning and for a file
# named go. The warning thus finds the run unfinished however fast or slow the machine is.
if [[ $2 != --cfg && $SLURM_PROCID == 1 && ! ${SLURM_RESTART_COUNT-} ]]; then
    trap 'scontrol update job="$SLURM_JOB_ID" TimeLimit=60; warned=yes' USR1
    until [[ ${warned-} && -e go ]]; do sleep 0.2; done
fi
exec "$REAL_PYTHON" "$@"
