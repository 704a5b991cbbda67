#!/bin/bash
# Tries `allweather sweep --slurm` on a real Slurm of one node, in two minutes or so.
#
# While a job trains, it is pre-empted, then warned of its time limit, and then the sweep itself is
# killed and run again. The evaluation's rows must equal those of an unbroken local sweep.
#
# Usage, as root on Debian: scripts/try-slurm.sh [ALLWEATHER], by default .venv/bin/allweather
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
#
# Slurm is bound to loopback, and runs in a network namespace that has no other interface. Its state
# is in a temporary folder, so a Slurm or a munge that the machine already runs is left alone.
set -euo pipefail

fail() {
    echo "Error: $*" >&2
    exit 1
}

if [ "${1-}" != --inside ]; then
    [ "$(id -u)" -eq 0 ] || fail "slurmd and the network namespace need root. Use sudo."
    for program in slurmctld slurmd sbatch munged mungekey ip ss unshare; do
        command -v "$program" >/dev/null ||
            fail "There is no $program. Install slurmctld, slurmd, slurm-client, munge and iproute2."
    done
    allweather=$(command -v "${1:-$(dirname "$0")/../.venv/bin/allweather}") ||
        fail "There is no allweather command. Run make install, or give its path."
    unshare --net --uts true || fail "No network namespace can be made here, as in most containers."
    exec unshare --net --uts bash "$0" --inside "$(realpath "$allweather")"
fi

allweather=$2
state=$(mktemp -d)
daemons=()
sweep=
export SLURM_CONF=$state/slurm.conf OMP_NUM_THREADS=1
unset "${!SBATCH_@}" "${!SQUEUE_@}"

# Runs a command until it succeeds, for at most three minutes.
await() {
    local what=$1 deadline=$((SECONDS + 180))
    shift
    until "$@"; do
        [ $SECONDS -lt $deadline ] || fail "Gave up waiting for $what."
        sleep 0.5
    done
}

listeners() { ss -Hltn | awk '{print $4}' | xargs; }
queue_is_empty() { [ -z "$(squeue --noheader)" ]; }

stop() {
    local status=$?
    trap - EXIT
    [ -z "$sweep" ] || kill "$sweep" 2>/dev/null || true
    if [ ${#daemons[@]} -eq 3 ] && scancel --user=root; then
        (await "the jobs to end" queue_is_empty) || true
    fi
    [ ${#daemons[@]} -eq 0 ] || kill "${daemons[@]}" 2>/dev/null || true
    wait
    if [ $status -eq 0 ]; then rm -rf "$state"; else echo "The logs are in $state." >&2; fi
    exit $status
}
trap stop EXIT
trap 'exit 130' INT TERM

cd "$state"
chmod 755 .
hostname localhost
ip link set lo up
# Slurm resolves no IPv4 name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

mkdir controller node
cat >slurm.conf <<END
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=usual Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
END

mungekey --create --keyfile="$state/munge.key"
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --seed-file="$state/munged.seed" >munged.log 2>&1 &
daemons+=($!)
await munged test -S munge.socket
slurmctld -D >slurmctld.log 2>&1 &
daemons+=($!)
slurmd -D -N localhost >slurmd.log 2>&1 &
daemons+=($!)
node_is_idle() { [ "$(sinfo --noheader --partition=usual --format=%t 2>/dev/null)" = idle ]; }
await "the node" node_is_idle
[ "$(ip -oneline address | awk '{print $2}' | sort -u)" = lo ] || fail "There is more than loopback."
echo "$(sinfo --version) is up, on $(listeners)."

cat >trial.toml <<'END'
out = "runs/a name; with $(odd) 'characters'"

[slurm]
minutes = 60

[train.agent]
agent = "drqv2"
task = "toy-dot"
preset = "debug"
env_steps = 8000
eval_every = 0

[evaluate.scores]
policy = "@agent"
episodes = 3
video = false
END
out="runs/a name; with \$(odd) 'characters'"
training=$out/agent/toy-dot_drqv2_seed=0
rows=$out/scores/toy-dot_drqv2_seed=0/episodes.jsonl

logged() { cat "$training/metrics.jsonl" 2>/dev/null | wc -l; }
has_logged() { [ "$(logged)" -ge "$1" ]; }
has_restarted() { scontrol show job "$job" | grep -q "Restarts=$1 "; }
has_started() { [ "$(cat "$training"/slurm/*log.out | grep -c "# agent/")" -ge "$1" ]; }

"$allweather" sweep trial.toml --slurm &
sweep=$!
await "training to start" has_logged 20
job=$(squeue --noheader --format=%i)
[ -z "$(listeners | tr ' ' '\n' | grep -v '^127\.')" ] || fail "Slurm listens on $(listeners)."

echo "Pre-empting job $job with a more urgent one."
sbatch --quiet --partition=urgent --output=/dev/null --wrap="sleep 1"
await "the first requeue" has_restarted 1
await "training to resume" has_started 2
await "training to go on" has_logged $(($(logged) + 10))

echo "Sending job $job the signal that comes before a time limit."
scancel --signal=USR2 "$job"
await "the second requeue" has_restarted 2

echo "Killing the sweep, and running it again."
kill -KILL $sweep
wait $sweep 2>/dev/null || true
"$allweather" sweep trial.toml --slurm &
sweep=$!
wait $sweep
sweep=
has_started 3 || fail "The job did not start three times."
[ "$(find "$training/slurm" -name '*log.out' | wc -l)" -eq 1 ] || fail "It was submitted twice."

echo "Running the same sweep unbroken, without Slurm."
mkdir unbroken
(cd unbroken && "$allweather" sweep ../trial.toml)
cmp "$rows" "unbroken/$rows" || fail "The rows differ."
echo "Passed: after two requeues and a killed sweep, all $(wc -l <"$rows") rows are the same."
