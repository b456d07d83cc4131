#!/usr/bin/env bash
# check.sh MAJOR FLAVOR [sizes]: build with assertions, in build/assert/MAJOR-FLAVOR, and run
# PostgreSQL's own suites on it, unless they have passed for exactly this source, these patches and
# these options. With `sizes`, they run while every cache is resized at random ten times a second,
# and two of them also with the default sizes, with the smallest caches and with large ones.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" "${2:-}"
# shellcheck source=patched-pg/compile.sh
. "$here/compile.sh"

# Lanes run side by side. The suites in one lane share a folder, or are parallel in themselves.
suites_at_each_size=(src/test/regress src/test/isolation)
other_suites=(contrib/test_decoding src/test/modules/test_misc src/test/modules/commit_ts src/test/recovery)
wal_suites=(src/test/modules/test_wal_format contrib/pg_walinspect
    src/bin/{pg_waldump,pg_resetwal,pg_walsummary,pg_rewind,pg_combinebackup})
caches=(commit_timestamp multixact_member multixact_offset notify serializable subtransaction transaction)

name=$major-$flavor-assert
prefix=$build_root/assert/$major-$flavor
log=$build_root/src/$name.log
options+=(--enable-cassert CFLAGS=-Og)
((major < 18)) || options+=(--enable-injection-points)

sizes=${3:-}
wanted=$(inputs)$sizes
if [[ -x $prefix/bin/postgres && $(cat "$prefix/.passed" 2>/dev/null) == "$wanted"* ]]; then
    say "PostgreSQL's suites have passed on $name with these patches"
    exit 0
fi

# The server refuses root, and nobody may be unable to read the checkout. A failure keeps the tree.
scratch=$(mktemp -d -t pgsonde-check.XXXXXX)
say "building PostgreSQL $name in $scratch and running its suites (about 10 minutes on two cores)"
compile "$scratch/tree" "$prefix"
unprivileged=(env "HOME=$scratch")
if ((EUID == 0)); then
    chown -R nobody "$scratch"
    unprivileged+=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups)
fi
step "temporary installation" "${unprivileged[@]}" make temp-install

resizing=()
if [[ $sizes && $flavor != stock ]]; then
    echo "debug_slru_resize_interval = 100ms" >"$scratch/resizing.conf"
    chmod a+r "$scratch/resizing.conf"
    resizing=("TEMP_CONFIG=$scratch/resizing.conf")
fi

# suite FOLDER [VARIABLE=VALUE]
suite() {
    "${unprivileged[@]}" make -C "$1" check NO_TEMP_INSTALL=1 "PROVE_FLAGS=-j$(nproc)" "${@:2}" && return
    find "$1" -name regression.diffs -exec head -n 15 {} +
    return 1
}

at_each_size() {
    step "$1" suite "$1"
    [[ $sizes && $flavor/$major != stock/15 ]] || return 0
    for buffers in 16 1024; do
        local settings=$scratch/${1##*/}-$buffers.conf
        { printf "%s_buffers = $buffers\n" "${caches[@]}"; echo "track_commit_timestamp = on"; } >"$settings"
        chmod a+r "$settings"
        step "$1, every cache at $buffers buffers" suite "$1" "TEMP_CONFIG=$settings"
    done
    [[ ${resizing[*]} ]] || return 0
    step "$1, resizing" suite "$1" "${resizing[@]}"
    step "$1 did resize" grep -rqs --include=postmaster.log 'resized cache' "$1"
}

one_by_one() { for folder in "$@"; do step "$folder" suite "$folder" "${resizing[@]}"; done; }

lanes=()
lane() {
    log=$build_root/src/$name-${2##*/}.log
    : >"$log"
    "$@" &
    lanes+=($!)
}
if [[ $flavor == compact-wal ]]; then
    # The recovery suite then runs regress with wal_consistency_checking=all, and replays it.
    export PG_TEST_EXTRA=wal_consistency_checking
    lane one_by_one "${wal_suites[@]}"
fi
for folder in "${suites_at_each_size[@]}"; do lane at_each_size "$folder"; done
lane one_by_one "${other_suites[@]}"
lane one_by_one src/test/subscription
failed=false
for pid in "${lanes[@]}"; do wait "$pid" || failed=true; done
! $failed || die "PostgreSQL's suites failed on $name; their output is under $scratch/tree"
rm -rf "$scratch"
echo "$wanted" >"$prefix/.passed"
say "PostgreSQL's suites passed on $name"
