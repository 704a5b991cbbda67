#!/bin/bash
# Tries `allweather sweep --slurm` on a real Slurm of one node, in ten minutes or so.
#
# While a job trains, it is pre-empted in three ways and warned of its time limit, and the sweep
# itself is killed and run again. The evaluation's rows must equal those of an unbroken local sweep.
# Then come a cancelled job, a submit limit, and a controller that answers too late.
#
# Usage, as root on Debian: scripts/try-slurm.sh [ALLWEATHER], by default .venv/bin/allweather
#   apt-get install --no-install-recommends slurm-wlm slurmdbd mariadb-server munge iproute2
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
    for program in slurmctld slurmd slurmdbd mariadbd sbatch munged mungekey ip ss unshare; do
        command -v "$program" >/dev/null ||
            fail "There is no $program. Install the packages that this script's header lists."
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
    if [ ${#daemons[@]} -eq 5 ] && scancel --user=root; then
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
KillWait=30
MessageTimeout=5
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$state/munge.socket
AccountingStorageEnforce=limits
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=usual Nodes=localhost Default=YES PriorityTier=1
PartitionName=cancelling Nodes=localhost PriorityTier=1 PreemptMode=CANCEL
PartitionName=graceful Nodes=localhost PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=localhost PriorityTier=2
END
cat >slurmdbd.conf <<END
AuthType=auth/munge
AuthInfo=socket=$state/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
CommunicationParameters=NoInAddrAny
SlurmUser=root
PidFile=$state/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END
chmod 600 slurmdbd.conf

mungekey --create --keyfile="$state/munge.key"
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --seed-file="$state/munged.seed" >munged.log 2>&1 &
daemons+=($!)
await munged test -S munge.socket
database=(--no-defaults --user=root --datadir="$state/database")
mariadb-install-db "${database[@]}" --auth-root-authentication-method=normal >mariadb.log 2>&1
mariadbd "${database[@]}" --bind-address=127.0.0.1 --socket="$state/mariadb.socket" \
    --pid-file="$state/mariadb.pid" >>mariadb.log 2>&1 &
daemons+=($!)
await MariaDB test -S mariadb.socket
slurmdbd -D >slurmdbd.log 2>&1 &
daemons+=($!)
account() { sacctmgr --immediate "$@" >>sacctmgr.log 2>&1; }
await slurmdbd account add cluster trial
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
partition = "graceful"

[train.agent]
agent = "drqv2"
task = "toy-dot"
preset = "debug"
env_steps = 8000
eval_every = 0
log_every = 1000000  # so that only a pre-emption makes a checkpoint

[evaluate.scores]
policy = "@agent"
episodes = 3
video = false
END
out="runs/a name; with \$(odd) 'characters'"
training=$out/agent/toy-dot_drqv2_seed=0
rows=$out/scores/toy-dot_drqv2_seed=0/episodes.jsonl

count() { cat "$training"/slurm/*log.out 2>/dev/null | grep -c "$1" || true; }
has_said() { [ "$(count "$1")" -ge "$2" ]; }
has_restarted() { scontrol show job "$job" | grep -q "Restarts=$1 "; }
is_pending() { [ "$(squeue --noheader --jobs="$job" --format=%T)" = PENDING ]; }
let_it_train() {
    await "start $1" has_said "replay takes" "$1"
    sleep 5
}

# Pre-empts the job, checks that it saves and comes back, and moves it to another partition.
preempt() {
    local restart=$1 next=$2 urgent
    let_it_train "$restart"
    urgent=$(sbatch --parsable --partition=urgent --output=/dev/null --wrap="sleep 600")
    await "requeue $restart" has_restarted "$restart"
    await "the job to leave its node" is_pending
    scontrol update job="$job" partition="$next"
    scancel "$urgent"
    await "training to carry on" has_said "Carrying on" "$restart"
    [ "$(grep -h "Carrying on" "$training"/slurm/*log.out | sort -u | wc -l)" -eq "$restart" ] ||
        fail "The job saved nothing new."
}

# As in the shell of another job. With these variables, srun would fail at once.
SLURM_JOB_ID=999 SLURM_NTASKS=4 SLURM_MEM_PER_CPU=1 SLURM_MEM_PER_GPU=1 SLURM_GPUS=8 \
    "$allweather" sweep trial.toml --slurm &
sweep=$!
await "training to start" has_said "replay takes" 1
job=$(squeue --noheader --format=%i)

echo "Pre-empting job $job with SIGTERM alone, and a grace time."
preempt 1 cancelling
echo "Pre-empting it where Slurm cancels, with no grace time."
preempt 2 usual
echo "Pre-empting it where Slurm requeues."
preempt 3 usual

echo "Sending it the signal that comes before a time limit."
scancel --signal=USR2 "$job"
await "the last requeue" has_restarted 4

echo "Killing the sweep, and running it again."
kill -KILL $sweep
wait $sweep 2>/dev/null || true
"$allweather" sweep trial.toml --slurm &
sweep=$!
wait $sweep
sweep=
has_said "# agent/" 5 || fail "The job did not start five times."
[ "$(find "$training/slurm" -name '*log.out' | wc -l)" -eq 1 ] || fail "It was submitted twice."

echo "Running the same sweep unbroken, without Slurm."
mkdir unbroken
(cd unbroken && "$allweather" sweep ../trial.toml)
cmp "$rows" "unbroken/$rows" || fail "The rows differ."

echo "Cancelling a job that was once pre-empted."
training=cancelled/agent/toy-dot_drqv2_seed=0
"$allweather" sweep trial.toml --slurm --out cancelled &
sweep=$!
await "training to start" has_said "replay takes" 1
job=$(squeue --noheader --format=%i)
preempt 1 graceful
scancel "$job"
! wait $sweep || fail "The sweep passed."
sweep=
queue_is_empty && has_restarted 1 || fail "The cancelled job came back."

cat >scores.toml <<'END'
[evaluate.scores]
task = "toy-dot"
policy = "random"
grid.seed = [0, 1, 2]
episodes = 1
video = false
END
# Runs that sweep, which must meet the given refusal and yet submit each job once.
sweep_despite() {
    "$allweather" sweep scores.toml --slurm --out "$1" 2>&1 | tee "$1.log"
    grep -q "$2" "$1.log" || fail "Slurm never said $2."
    await "the queue to empty" queue_is_empty
    [ "$(find "$1" -name '*log.out' | wc -l)" -eq 3 ] || fail "A job was submitted twice."
}

echo "Submitting while the controller hangs."
mkdir bin
cat >bin/sbatch <<END
#!/bin/bash
mkdir hung 2>/dev/null && kill -STOP $(cat slurmctld.pid)
trap "kill -CONT $(cat slurmctld.pid)" EXIT
$(command -v sbatch) "\$@"
END
chmod +x bin/sbatch
PATH=$state/bin:$PATH sweep_despite late "timed out"

echo "Submitting under a limit of one job."
account modify user root set MaxSubmitJobs=1
sweep_despite limited AssocMaxSubmitJobLimit
echo "Passed."
