#!/usr/bin/env bash
# build.sh MAJOR FLAVOR: install that PostgreSQL in build/pg/MAJOR-FLAVOR, unless it is up to date.
# PG_CONFIGURE adds options for ./configure. PG_WAL_PATCHES=N takes only the first N of compact-wal's
# own patches. That is for benchmarks: such a build has the flavor's magic numbers, but not its format.
# PG_BEFORE=WORD, also for benchmarks, ends the series before the first patch with WORD in its name.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" "${2:-}"
# shellcheck source=patched-pg/compile.sh
. "$here/compile.sh"

name=$major-$flavor${PG_WAL_PATCHES:+-$PG_WAL_PATCHES}${PG_BEFORE:+-before-$PG_BEFORE}
prefix=$build_root/pg/$name
log=$build_root/src/$name.log
flags="-O2 -fno-omit-frame-pointer"
# A build that won't be installed needs no types or variables in its debug information. It has the
# same code, and compiles a fifth sooner.
[[ ${PG_RELEASE:-} != tested ]] || flags+=" -g1"
options+=(--enable-debug "CFLAGS=$flags")
build_unless_current
