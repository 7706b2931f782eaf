#!/bin/bash
# Usage: real_schedulers.sh slurm|gridengine [FARM]
# Autoscales from zero nodes to a finished job and back on a real one-host scheduler. The first allocation
# reaches its time limit in the middle of a task. It needs root, and Debian's slurmctld, slurmd, slurm-client and
# munge, or gridengine-{master,exec,client}. Everything runs in private namespaces with only a loopback interface.
set -eu
provider=$1 farm=$(realpath "${2:-.venv/bin/farm}")
if [ $$ != 1 ]; then
    # When the first process of a PID namespace exits, the kernel kills the daemons.
    exec unshare --net --uts --mount --pid --kill-child --mount-proc bash "$0" "$provider" "$farm"
fi

wait_until() {
    for _ in $(seq 400); do eval "$1" >/dev/null 2>&1 && return; sleep 0.3; done
    echo "timed out waiting for: $1" >&2
    "$farm" autoscale list
    exit 1
}

start_slurm() {
    mkdir /run/munge state
    mungekey --create --keyfile="$PWD/munge.key"
    munged --force --key-file="$PWD/munge.key" --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log"
    export SLURM_CONF=$PWD/slurm.conf
    printf '%s\n' ClusterName=test SlurmctldHost=head ProctrackType=proctrack/linuxproc MailProg=/bin/true \
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides \
        SchedulerParameters=batch_sched_delay=0 "StateSaveLocation=$PWD/state" "SlurmdSpoolDir=$PWD/spool" \
        'NodeName=head CPUs=2' 'PartitionName=main Nodes=head Default=YES' >"$SLURM_CONF"
    slurmctld
    slurmd
    wait_until 'sinfo --noheader | grep idle'
    list_jobs() { squeue --noheader; }
}

start_gridengine() {
    export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
    cp -a $SGE_ROOT/default/common common
    echo head >common/act_qmaster
    mount --bind common $SGE_ROOT/default/common
    mount -t tmpfs tmpfs /var/spool/gridengine
    install -d -o sgeadmin /var/spool/gridengine/{,qmaster,execd,spooldb} /run/gridengine
    setpriv --reuid sgeadmin /usr/share/gridengine/scripts/init_cluster $SGE_ROOT default \
        /var/spool/gridengine/spooldb sgeadmin >/dev/null
    sge_qmaster
    wait_until 'qconf -sh'
    qconf -as head
    qconf -sconf | sed -E '1d; s/^(min_[ug]id) .*/\1 0/; s|^mailer .*|mailer /bin/true|' >global
    qconf -Mconf global
    qconf -ssconf | sed 's/^schedule_interval .*/schedule_interval 0:0:1/' >scheduler
    qconf -Msconf scheduler
    qconf -sq | sed -E 's/^qname .*/qname main/; s/^hostlist .*/hostlist head/; s/^slots .*/slots 2/
        s/^(load_thresholds|pe_list) .*/\1 NONE/' >queue
    qconf -Aq queue
    sge_execd
    list_jobs() { qstat; }
}

hostname head
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, which needs an address other than 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/trial
cd /run/trial
echo '127.0.0.1 head localhost' >hosts
mount --bind hosts /etc/hosts
unset FARM_URL
export FARM_HOME=$PWD/home FARM_SOCKET=
"start_$provider"

"$farm" up --no-node
"$farm" autoscale add trial --provider "$provider" --max-nodes 1 --slots 1 --time 24s --idle-exit 2s
# The first attempt of task 2 outlasts its allocation.
job=$("$farm" submit --array 1-3 -- sh -c \
    'echo "$FARM_INDEX $FARM_NODE" >>attempts; [ "$FARM_INDEX" = 2 ] && mkdir once && sleep 1000; echo "output $FARM_INDEX"')
timeout 180 "$farm" wait "$job" || { "$farm" why "$job"; exit 1; }
wait_until '[ -z "$(list_jobs)$("$farm" nodes --json)" ]'
cat attempts
"$farm" autoscale list
[ "$(grep '^2 ' attempts | sort -u | wc -l)" = 2 ]
for index in 1 2 3; do "$farm" logs "$job.$index" | grep -x "output $index"; done
"$farm" down
echo "$provider: passed"
