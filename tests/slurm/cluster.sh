#!/bin/bash
# Run a command, or a shell, beside a real two-node Slurm that ends with it:
#   tests/slurm/cluster.sh [COMMAND...]
# The cluster has its own network, processes, host names and folder, so it neither meets a Slurm
# that this machine belongs to nor leaves anything behind.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

refuse() {
    echo "Slurm cannot start here: $*" >&2
    exit 1
}

if [[ ${1-} != --inside ]]; then
    for program in slurmctld slurmd sbatch munged ip unshare mount; do
        command -v "$program" >/dev/null || refuse "there is no $program." \
            "On Debian: apt-get install slurmctld slurmd slurm-client munge iproute2"
    done
    apart=(unshare --net --uts --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || apart+=(--map-current-user --keep-caps)
    reason=$("${apart[@]}" true 2>&1) || refuse "it needs namespaces of its own ($reason)."
    # Not under TMPDIR, which may be too long for the name of a socket.
    folder=$(mktemp -d /tmp/dndfnet-slurm.XXXXXX)
    trap 'rm -rf "$folder"' EXIT
    "${apart[@]}" bash "$0" --inside "$folder" "$@"
    exit
fi

# This is process 1 of the namespace: when it exits, the kernel ends every daemon and job.
folder=$2
shift 2
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SQUEUE_@}" "${!SINFO_@}"
export SLURM_CONF=$folder/slurm.conf

ip link set lo up
ip address add 127.0.0.2/8 dev lo # with only 127.0.0.1, Slurm's address look-ups find nothing
hostname login
echo '127.0.0.1 localhost login node1 node2' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

chmod 755 "$folder"
mkdir "$folder"/{state,node1,node2}
ln -s /dev/null "$folder/gpu0" # any character device passes for a GPU
ln -s /dev/zero "$folder/gpu1"
echo "Name=gpu Type=dummy File=$folder/gpu[0-1]" >"$folder/gres.conf"
echo 'CgroupPlugin=cgroup/v1' >"$folder/cgroup.conf"
cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=login
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdSpoolDir=$folder/%n
SlurmdPidFile=$folder/%n.pid
# A requeued job waits for its credential to expire, by default for two minutes.
AuthInfo=socket=$folder/munge.socket,cred_expire=10
MessageTimeout=60
KillWait=15
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# Believe the node lines below, whatever the hardware.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
MinJobAge=86400
ReturnToService=2
# Two site policies that the scripts have to overrule.
JobRequeue=0
KillOnBadExit=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
JobSubmitPlugins=lua
NodeName=node1 Port=6821 CPUs=32 RealMemory=64000 Gres=gpu:dummy:2
NodeName=node2 Port=6822 CPUs=32 RealMemory=64000 Gres=gpu:dummy:2
PartitionName=main Nodes=ALL PriorityTier=2 PreemptMode=OFF Default=YES
PartitionName=preemptible Nodes=ALL PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=gpu_only Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
cat >"$folder/job_submit.lua" <<END
function slurm_job_submit(job)
    if job.partition == "gpu_only" and not string.find(job.tres_per_node or "", "gpu") then
        slurm.log_user("This partition is for jobs with GPUs.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
END

nodes_are_idle() { [[ $(timeout 10 sinfo --noheader -p main -o '%D %t') == '2 idle' ]]; }

await() {
    until "$@" 2>/dev/null; do
        ((SECONDS < 120)) || refuse "its daemons said:"$'\n'"$(tail "$folder"/*.log)"
        sleep 0.2
    done
}

# In a session of its own, so that Ctrl-C in the shell spares it.
daemon() { setsid --fork "${@:2}" </dev/null >"$folder/$1.log" 2>&1; }

(umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
# Forced, since in a user's namespace /tmp seems to have no owner.
daemon munged munged --foreground --force --socket="$folder/munge.socket" \
    --key-file="$folder/munge.key" --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed"
await test -S "$folder/munge.socket"
daemon slurmctld slurmctld -D
daemon node1 slurmd -D -N node1
daemon node2 slurmd -D -N node2
await nodes_are_idle

echo "Slurm is up, with its logs in $folder." >&2
(($#)) || set -- "${SHELL:-bash}"
"$@"
