# rankshift's srun: after a failure it starts the ranks again, on the nodes that still answer.
srun() {
    local again=() guards=() said status next
    said=$(mktemp)
    unset SLURM_NO_KILL "${!SQUEUE_@}"
    export SLURM_EXPORT_ENV=ALL
    while :; do
        [ -z "$rankshift_no_kill" ] || rankshift_guard
        {
            command srun "${again[@]}" "$@" 2>&1 >&3 | tee "$said" >&2
            status=${PIPESTATUS[0]}
        } 3>&1
        [ "$status" != 0 ] && rankshift_find_next && [ -n "$next" ] || break
        eval "$next"
    done
    rm -f "$said"
    kill "${guards[@]}" 2>/dev/null || :
    return "$status"
}

# Sets $next to the commands that prepare another start, or to nothing. A requeue sends TERM, and
# only after it can bad nodes be excluded. So that signal is put off until the decision is made.
rankshift_find_next() {
    local users_trap is_ended=
    users_trap=$(trap -p TERM)
    trap is_ended=1 TERM
    next=$(
        trap "" TERM
        rankshift_decide "$status" <"$said"
    ) || next=
    eval "${users_trap:-trap - TERM}"
    [ -z "$is_ended" ] || kill -TERM $$
}

# Under --no-kill, a job that loses the node of this script would hold the others until its time
# limit. So two of them look out for that.
rankshift_guard() {
    local node earlier=("${guards[@]}")
    guards=()
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME" |
        sed -n '1p;$p' | uniq); do
        rankshift_guard_from "$node" </dev/null >/dev/null &
        guards+=($!)
    done
    kill "${earlier[@]}" 2>/dev/null || :
}

# Runs in the background until it gets TERM, and reports a guard that ends before that.
rankshift_guard_from() {
    local name errors last_words job=$SLURM_JOB_ID
    [ -z "${SLURM_ARRAY_TASK_ID-}" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    # srun would take the job's tasks and GPUs from these, and refuse a step of one task.
    for name in "${!SLURM_@}" "${!SRUN_@}"; do
        [[ ! $name =~ $rankshift_shape ]] || unset "$name"
    done
    errors=$(mktemp)
    trap 'kill $(jobs -p) 2>/dev/null; rm -f "$errors"; exit' TERM
    "$(type -P srun)" --job-name=rankshift-guard --overlap --gres=none --mpi=none --nodelist="$1" \
        --nodes=1 --ntasks=1 --ntasks-per-node=1 bash -c '
        trap "" USR2 PIPE
        refusals=0
        while sleep 60; do
            nodes=$(squeue -h -j "$0" -t RUNNING -o %N) && [ -n "$nodes" ] &&
                nodes=$(scontrol show hostnames "$nodes") || continue
            grep -qxF "$1" <<<"$nodes" && continue
            scontrol requeue "$0" && continue
            # Slurm also refuses when it is busy, and when the other guard has just been first.
            refusals=$((refusals + 1))
            [ "$refusals" -lt 3 ] || scancel --state=RUNNING "$0"
        done' "$job" "$SLURMD_NODENAME" 2>"$errors" &
    wait $! || :
    last_words=$(tail -n 1 "$errors")
    rm -f "$errors"
    # Every step ends with a job that is cancelled or requeued.
    [ "$(squeue -h -j "$job" -o %T)" != RUNNING ] ||
        echo "warning: the guard on $1 has ended, and does not watch the batch node. $last_words" >&2
}
