#!/bin/bash
# The least of OAR that starts a job's processes on other NFS clients. Its own state is not on NFS.
# Jobs take turns at having node-1 and node-2 as their first node.
spool=/run/spool
on() {
    local host=$1
    shift
    # shellcheck disable=SC2016
    unshare -m -u sh -c 'hostname "$0" && mount --bind "/mnt/$0" /home/shared && cd /home/shared && exec "$@"' "$host" "$@"
}
record() { printf '"%s": {"state": "%s", "name": "%s", "exit_code": 0}' "$1" "$(<"$spool/$1.state")" "$(<"$spool/$1.name")"; }
clean=(env -i HOME="$HOME" PATH="$PATH" TMPDIR=/dev/shm)

case ${0##*/} in
oarsub)
    echo >>$spool/count
    id=$(wc -l <$spool/count)
    echo "$2" >"$spool/$id.name"
    echo Running >"$spool/$id.state"
    printf 'node-%s\n' 1 2 >"$spool/$id.nodes"
    {
        on "node-$((2 - id % 2))" "${clean[@]}" OAR_JOB_ID="$id" OAR_NODEFILE="$spool/$id.nodes" \
            OAR_JOB_WALLTIME_SECONDS=1200 sh -c "${*: -1}"
        echo Terminated >"$spool/$id.state"
    } </dev/null >/dev/null 2>&1 &
    echo "OAR_JOB_ID=$id"
    ;;
oarstat) [ "$3" = -j ] && echo "{$(record "$4")}" ;;
oarsh) on "$1" "${clean[@]}" sh -c "$2" ;;
ssh) on frontend "${clean[@]}" sh -c "${*: -1}" ;;
*) exit 1 ;;
esac
