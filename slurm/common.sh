# shellcheck shell=bash
# Sourced by the job scripts.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
STOPPED=75 # a rank was asked to stop, or met an outage or a lost peer; the same command goes on

if [[ -e $checkout/slurm/site.sh ]]; then
    set -a
    # shellcheck source=slurm/site.example.sh
    source "$checkout/slurm/site.sh"
    set +a
fi

fail() {
    echo "error: $*" >&2
    exit 1
}

python=${DNDFNET_PYTHON:-$checkout/.venv/bin/python}
command -v "$python" >/dev/null ||
    fail "There is no $python. Run 'make install', or set DNDFNET_PYTHON in slurm/site.sh."

# The last task of an array has the array's own number, which would address all of its tasks.
job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-${SLURM_JOB_ID-}}

in_batch_job() { [[ $0 == */slurm_script ]]; }

job_has() {
    local shown
    for _ in {1..30}; do # the controller may be restarting
        shown=$(scontrol show job "$job") && break
        sleep 10
    done
    grep -q "^ *JobState=$1" <<<"$shown"
}

# Prints a line for each run of these overrides: its experiment if it has its own data, or else "-".
runs_with_own_data() {
    local listed
    listed=$("$python" "$checkout/train.py" --cfg --multirun "$@" 2>&1) || (($? == STOPPED)) ||
        fail "${listed#error: }"
    awk '/^[^ ]/ { group = $1 }
        group == "experiment:" { name = $2; own[++runs] = "-" }
        group == "data:" && /^  (root|builtin): / && $2 != "null" { own[runs] = name }
        END { for (run = 1; run <= runs; run++) print own[run] }' <<<"$listed"
}

# Sets `settings`: the defaults of a cluster run, then the user's overrides, which win.
choose_settings() {
    local argument flag='' experiments=paper data_named='' stored='' named='' of_data=()
    for argument; do
        [[ $flag == --config-dir || $flag == -cd ]] && argument=config_dir=$argument
        flag=$argument
        case ${argument#+} in
            experiment=*) experiments=${argument#*=} named=yes ;;
            run_dir=*) stored=${argument#*=}/config.yaml ;;
            data.root=*) data_named=yes ;;
            data=* | data.builtin=* | config_dir=* | --config-dir=* | -cd=*)
                of_data+=("$argument") ;;
        esac
    done
    settings=(experiment=paper evaluate=true)
    if [[ ! $named && -e $stored ]]; then
        # A run that exists has its own experiment, and its own data unless that has moved.
        settings=(evaluate=true)
        local root
        root=$(sed -n 's/^  root: //p' "$stored")
        [[ $root == null || -e $root || ! ${DNDFNET_DATA-} ]] && data_named=yes
    fi
    local runs='' own
    [[ $data_named ]] ||
        runs=$(runs_with_own_data "experiment=$experiments" "${of_data[@]}") || exit
    own=$(grep -m1 -vx -- - <<<"$runs")
    if [[ ! $data_named && ! $own ]] || grep -qx -- - <<<"$runs"; then
        [[ ! $own ]] ||
            fail "$own has its own images. Submit it by itself, or give data.root=DIR for all."
        [[ ${DNDFNET_DATA-} ]] ||
            fail "Where are the images? Give data.root=DIR after the script's name, or set" \
                "DNDFNET_DATA in the environment or in $checkout/slurm/site.sh."
        settings+=("data.root=$DNDFNET_DATA")
    fi
    [[ ${DNDFNET_STAGE_DIR-} ]] && settings+=("data.stage_dir=$DNDFNET_STAGE_DIR")
    settings+=("$@")
}

# Sets `layout`, srun's options for one rank a GPU, or without GPUs for the job's own tasks.
lay_out_ranks() {
    local nodes=$SLURM_JOB_NUM_NODES per_task=${SLURM_GPUS_PER_TASK-} ranks gpus
    ranks=${SLURM_NTASKS:-$((nodes * ${SLURM_NTASKS_PER_NODE:-1}))}
    # Without these, a step takes all that the job was given. With them, srun would obey the
    # script's own GPU count over the user's --gres, and count CPUs differently in each version.
    unset SLURM_GPUS_PER_NODE SLURM_{NTASKS,NPROCS,NTASKS_PER_NODE,CPUS_PER_TASK,TRES_PER_TASK}
    # NCCL can reach a neighbouring GPU directly only if every rank sees all of its node's.
    unset SLURM_{GPUS,GPUS_PER_TASK,GPU_BIND,TRES_BIND,NTASKS_PER_GPU,CPUS_PER_GPU}
    layout=(--nodes="$nodes" --export=ALL --cpu-bind=none)
    if ((${SLURM_GPUS_ON_NODE:-0})); then
        # On a node that is allocated whole, this script sees all its GPUs, and the site charges
        # for them all. A step sees only those that the ranks get.
        export DNDFNET_ALLOCATED_GPUS_A_NODE=$SLURM_GPUS_ON_NODE
        gpus=$(srun "${layout[@]}" --ntasks="$ranks" printenv SLURM_GPUS_ON_NODE) || return
        gpus=$(sort -u <<<"$gpus")
        [[ $gpus =~ ^[1-9][0-9]*$ ]] ||
            fail "Cannot find the same number of GPUs on each node. Ask with --gpus-per-node."
        ranks=$((nodes * gpus))
        layout+=(--ntasks-per-node="$gpus" ${per_task:+"--gpus-per-node=$gpus"})
    fi
    layout+=(--ntasks="$ranks")

    local threads=$((SLURM_CPUS_ON_NODE * nodes / ranks))
    ((threads)) || { layout+=(--overcommit) && threads=1; }
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$threads}

    # Once a rank has ended, the others get two minutes, of which wandb may need one. Killing them
    # at once would also strike after a clean stop, whose status is not 0.
    layout+=(--kill-on-bad-exit=0 --wait="${SLURM_WAIT:-120}")
}

# Passes srun's errors on, and leaves a file in $notes for each that decides the job's end. srun's
# own status cannot decide it, since a rank that was killed for being late outranks all the others.
watch_ranks() {
    trap '' TERM
    local line own='Exited with exit code|Out Of Memory|Segmentation fault|Illegal instr|Floating p'
    while IFS= read -r line || [[ $line ]]; do
        if [[ $line == *"$DNDFNET_PROGRESS_MARK" ]]; then
            : >"$notes/progress"
            continue
        elif [[ $line =~ srun:\ error:\ .*:\ ($own) && $line != *" code $STOPPED" ]]; then
            : >"$notes/failed"
        elif [[ $line == *"srun: error: Timed out waiting for job step"* ]]; then
            : >"$notes/lost"
        fi
        printf '%s\n' "$line" >&2
    done
}

# Each start in a row that saves nothing is followed by a longer pause, to outlast an outage.
requeue() {
    trap '' TERM # which the requeue itself brings on
    local limit=${DNDFNET_MAX_REQUEUES:-100} again="Submit the same command to continue." pause
    [[ -e $notes/progress ]] && stalls=0 || stalls=$((stalls + 1))
    pause=$(awk -v n="$stalls" -v seconds="${DNDFNET_OUTAGE_SECONDS:-60}" \
        'BEGIN { print n < 2 ? 0 : int(15 * seconds * (n - 1) ^ 2) }')
    if ((${SLURM_RESTART_COUNT:-0} >= limit)); then
        echo "Not requeued: DNDFNET_MAX_REQUEUES is $limit. $again"
    elif ((stalls >= ${DNDFNET_MAX_STALLS:-5})); then
        echo "Not requeued: $stalls starts in a row have saved nothing. The messages above say" \
            "why. If time ran out, raise --time or cluster.timeout_minutes. $again"
    else
        echo "Requeueing job $job."
        ((stalls)) && echo "$stalls" >"$stalls_file"
        if ! scontrol requeue "$job"; then
            echo "Not requeued. $again"
        elif ((pause)) && scontrol update job="$job" StartTime="now+$pause"; then
            echo "It waits for $pause seconds, as $stalls starts in a row have saved nothing."
        fi
    fi
}

# Runs Python with these arguments on every rank, and ends the job by one rule: it is over if the
# ranks finish or if one fails by itself. Whatever else befalls it may pass, so it is requeued.
run_ranks() {
    echo "$(date '+%F %T'): job $job starts on $SLURM_JOB_NODELIST."
    export DNDFNET_PROGRESS_MARK="dndfnet has saved some work"
    stalls_file=.slurm-$job.stalls
    stalls=$(cat "$stalls_file" 2>/dev/null)
    rm -f "$stalls_file"
    # ${now:…} in a setting stays the time of the job's first start.
    local first_start=.slurm-$job.start
    ((${SLURM_RESTART_COUNT:-0})) || date +%s 2>/dev/null >"$first_start"
    DNDFNET_FIRST_START=$(cat "$first_start" 2>/dev/null)
    export DNDFNET_FIRST_START
    { notes=$(mktemp -d 2>/dev/null || mktemp -d -p /tmp) && mkfifo "$notes/errors"; } || exit
    trap 'rm -rf "$notes"' EXIT
    # Slurm is ending the job. Stay while the ranks save. If the time ran out in the middle of a
    # step or of evaluation, requeue now, because KILL follows.
    trap '[[ ! -e $notes/failed ]] && job_has ".* Reason=TimeLimit" && requeue' TERM

    local status=$STOPPED
    if lay_out_ranks; then
        watch_ranks <"$notes/errors" &
        srun "${layout[@]}" "$python" "$@" 2>"$notes/errors" &
        local step=$!
        while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a trap cuts `wait` short
        wait "$step"
        status=$?
        until wait; do :; done
        [[ $status == 0 && -e $notes/lost ]] && status=$STOPPED
    fi
    # The ranks also stop for scancel and for Slurm's own requeues, which end the RUNNING state.
    if ((status)) && [[ ! -e $notes/failed ]] && job_has RUNNING; then requeue; fi
    [[ $status == 0 || -e $notes/failed ]] && rm -f "$first_start"
    exit "$status"
}

train() {
    choose_settings "$@"
    local status
    "$python" "$checkout/train.py" --cfg "${settings[@]}" >/dev/null
    status=$?
    # An outage is for the ranks to wait out.
    ((status == 0)) || { ((status == STOPPED)) && in_batch_job; } || exit "$status"
    if ! in_batch_job; then
        echo "The settings are well formed; dndfnet-plan also checks the data and the memory."
        echo "Nothing was submitted: put sbatch before this command."
        exit 0
    fi
    run_ranks "$checkout/train.py" "${settings[@]}"
}
