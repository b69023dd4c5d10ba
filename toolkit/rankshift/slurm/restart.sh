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
        [ "$status" != 0 ] && next=$(rankshift_decide "$status" <"$said") && [ -n "$next" ] || break
        eval "$next"
    done
    rm -f "$said"
    kill "${guards[@]}" 2>/dev/null
    return "$status"
}

# Under --no-kill, a job that loses the node of this script would hold the others until its time
# limit. So two of them look out for that.
rankshift_guard() {
    local node earlier=("${guards[@]}") job=$SLURM_JOB_ID
    [ -z "$SLURM_ARRAY_TASK_ID" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    guards=()
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME" |
        sed -n '1p;$p' | uniq); do
        "$(type -P srun)" --job-name=rankshift-guard --overlap --mpi=none --nodelist="$node" \
            --nodes=1 --ntasks=1 --ntasks-per-node=1 bash -c '
            trap "" USR2 PIPE
            while sleep 10; do
                nodes=$(squeue -h -j "$0" -o %N) && [ -n "$nodes" ] &&
                    nodes=$(scontrol show hostnames "$nodes") || continue
                grep -qxF "$1" <<<"$nodes" || { scontrol requeue "$0" || scancel "$0"; }
            done' "$job" "$SLURMD_NODENAME" </dev/null >/dev/null 2>&1 &
        guards+=($!)
    done
    kill "${earlier[@]}" 2>/dev/null
}
