#!/usr/bin/env bash
# deb.sh MAJOR: build Debian's own source package of that PostgreSQL with the series on top, and put
# the packages in dist/postgresql-MAJOR. Debian's options, patches and scripts stay as they are.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" patched
scripts=$here/../scripts
source_name=postgresql-$major
work=$build_root/deb/$source_name
output=${PGSONDE_DIST_DIR:-$(dirname "$here")/dist}/$source_name
series=$(cat "${patches[@]}" | sha256sum)
unset MAKEFLAGS MAKELEVEL MFLAGS
umask 022

rm -rf "$work"
mkdir -p "$work"
cd "$work"
for suite in $(suites_with_security); do
    "$scripts/apt-suite.sh" "$suite" source --download-only "$source_name" 2>>fetch.log && break
    rm -f "$source_name"_*
done
descriptions=("$source_name"_*.dsc)
((${#descriptions[@]})) || die "could not fetch the source of $source_name; see $work/fetch.log"
dpkg-source --no-check --extract "${descriptions[0]}" tree >/dev/null # apt has verified it
cd tree
theirs=$(dpkg-parsechangelog --show-field Version)
ours=$theirs+pgsonde$(date -u +%Y%m%d%H%M)

if [[ ${theirs%%-*} != "$version" ]]; then
    say "warning: Debian has ${theirs%%-*}; the series is tested on $version. Run make pg-rebase and make pg-check"
fi
newest=$(apt-cache madison "$source_name" | awk -F ' *[|] *' '{ print $2 }' | sort -V | tail -n 1)
is_behind() { [[ $newest ]] && dpkg --compare-versions "$newest" gt "$ours"; }

mkdir debian/patches/pgsonde
for patch in "${patches[@]}"; do
    patch -p1 --fuzz=0 --forward --batch --silent --no-backup-if-mismatch <"$patch" ||
        die "$(basename "$patch") does not apply to Debian's $theirs; run make pg-rebase PG=$major"
    cp "$patch" debian/patches/pgsonde
    echo "pgsonde/${patch##*/}" | tee -a debian/patches/series >>.pc/applied-patches
done
cat - debian/changelog >changelog <<EOF
$source_name ($ours) UNRELEASED; urgency=medium

  * Apply pgsonde's series ${series:0:8}, of ${#patches[@]} patches.

 -- $("$scripts/packager.sh")  $(date -uR)

EOF
mv changelog debian/changelog

# Debian keeps the rules in postgresql-common, and a later major needs a later one than the host has.
if grep -q postgresql-common-dev debian/control && ! dpkg-query -W postgresql-common-dev &>/dev/null; then
    (cd .. && "$scripts/apt-suite.sh" "$suite" download postgresql-common-dev && dpkg-deb --extract postgresql-common-dev_*.deb common)
    sed -i "s#/usr/share/postgresql-common/server#$work/common&#" debian/rules ../common/usr/share/postgresql-common/server/postgresql.mk
    sed -i '/^ postgresql-common-dev,/d' debian/control
fi

say "building $source_name $ours (about 15 minutes on two cores)"
DEB_BUILD_OPTIONS="nocheck ${DEB_BUILD_OPTIONS:-}" dpkg-buildpackage --build=any --no-sign --no-pre-clean \
    --build-profiles=nocheck "--jobs-force=$(nproc)" >../build.log 2>&1 ||
    { tail -n 20 ../build.log >&2; die "the build failed; see $work/build.log"; }

rm -rf "$output"
mkdir -p "$output"
mv ../*"${ours#*:}"_*.deb "$output"
cd .. && rm -rf tree
say "the packages are in $output"
if is_behind; then
    say "warning: apt offers $source_name $newest, whose source could not be had. These packages lack its fixes"
fi
