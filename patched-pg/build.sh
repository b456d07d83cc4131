#!/usr/bin/env bash
# build.sh MAJOR FLAVOR: install that PostgreSQL in build/pg/MAJOR-FLAVOR, unless it is up to date.
# PG_CONFIGURE adds options for ./configure.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" "${2:-}"

name=$major-$flavor
prefix=$build_root/pg/$name
tree=$build_root/src/$name
log=$build_root/src/$name.log

# What Debian's packages have and a data directory or its pg_hba.conf may depend on.
options=(--enable-dtrace --enable-debug --enable-tap-tests --disable-rpath
    --with-icu --with-lz4 --with-zstd --with-ssl=openssl --with-libxml --with-libxslt
    --with-uuid=e2fs --with-gssapi --with-ldap --with-pam --with-systemd
    --with-system-tzdata=/usr/share/zoneinfo "CFLAGS=-O2 -fno-omit-frame-pointer")
((major < 18)) || options+=(--with-liburing --with-libnuma)
read -ra extra <<<"${PG_CONFIGURE:-}"
options+=("${extra[@]}")

tarball=$("$here/fetch.sh" "$major")
inputs=$({ echo "${options[*]}"; cat "$tarball.sha256" "$0" "${patches[@]}"; } | sha256sum)
if [[ -x $prefix/bin/postgres && -f $prefix/.inputs && $(cat "$prefix/.inputs") == "$inputs" ]]; then
    say "PostgreSQL $name is up to date in $prefix"
    exit 0
fi
[[ $build_root != *[[:space:]]* ]] ||
    die "PostgreSQL can't be built under a path with spaces; set PGSONDE_BUILD_DIR to another folder"

rm -rf "$tree"
mkdir -p "$tree"
tar -xjf "$tarball" -C "$tree" --strip-components=1 --no-same-owner
cd "$tree"
for patch in "${patches[@]}"; do
    patch -p1 --fuzz=0 --forward --batch --silent --no-backup-if-mismatch <"$patch" ||
        die "$(basename "$patch") does not apply to $(basename "$tarball"); the series is tested on $version"
done

step() {
    say "  $1"
    "${@:2}" >>"$log" 2>&1 || { tail -n 20 "$log" >&2; die "PostgreSQL $name failed at '$1'; see $log"; }
}

say "building PostgreSQL $name with ${#patches[@]} patches (about 5 minutes on two cores)"
: >"$log"
# PostgreSQL's makefiles generate their headers only in a top-level make.
unset MAKEFLAGS MAKELEVEL MFLAGS
# Relative library paths keep the installation working wherever it is copied.
# shellcheck disable=SC2016
export LD_RUN_PATH='$ORIGIN/../lib:$ORIGIN/..:$ORIGIN'
step configure ./configure "--prefix=$prefix" "${options[@]}"
step compile make -j"$(nproc)" world-bin
rm -rf "$prefix"
step install make install-world-bin
echo "$inputs" >"$prefix/.inputs"
say "PostgreSQL $name is in $prefix"
