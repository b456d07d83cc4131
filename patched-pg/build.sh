#!/usr/bin/env bash
# build.sh MAJOR FLAVOR: install that PostgreSQL in build/pg/MAJOR-FLAVOR, unless it is up to date.
# PG_CONFIGURE adds options for ./configure. PG_WAL_PATCHES=N takes only the first N of compact-wal's
# own patches. That is for benchmarks: such a build has the flavor's magic numbers, but not its format.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" "${2:-}"
# shellcheck source=patched-pg/compile.sh
. "$here/compile.sh"

name=$major-$flavor${PG_WAL_PATCHES:+-$PG_WAL_PATCHES}
prefix=$build_root/pg/$name
log=$build_root/src/$name.log
options+=(--enable-debug "CFLAGS=-O2 -fno-omit-frame-pointer")

wanted=$(inputs)
if [[ -x $prefix/bin/postgres && $(cat "$prefix/.inputs" 2>/dev/null) == "$wanted" ]]; then
    say "PostgreSQL $name is up to date in $prefix"
    exit 0
fi
say "building PostgreSQL $name with ${#patches[@]} patches (about 5 minutes on two cores)"
compile "$build_root/src/$name" "$prefix"
echo "$wanted" >"$prefix/.inputs"
say "PostgreSQL $name is in $prefix"
