#!/usr/bin/env bash
# Unpacks Debian's PostgreSQL 19 beside the other test servers. Only experimental has it, and it needs
# the libraries of sid, so those come along and its programs are pointed at them.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
home=/var/cache/pgsonde-test-servers/19
[[ ! -f $home/.installed ]] || exit 0

umask 022
rm -rf "$home"
mkdir -p "$home/usr/lib"
cd "$home"
ln -s usr/lib lib
"$scripts/apt-suite.sh" experimental download postgresql-19 postgresql-client-19 postgresql-server-dev-19 libpq5
mapfile -t libraries < <(for package in ./*.deb; do dpkg-deb --field "$package" Depends; done |
    tr , '\n' | awk '$1 ~ /^(lib|zlib)/ && $1 !~ /^libpq|-dev$|-perl$/ { print $1 }' | sort -u)
"$scripts/apt-suite.sh" sid install --download-only --no-install-recommends "${libraries[@]}"
for package in apt/archives/lib*.deb apt/archives/zlib*.deb ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink
done
folder=$home/usr/lib/$(uname -m)-linux-gnu
for program in usr/lib/postgresql/19/bin/*; do
    [[ $(head -c 2 "$program") != '#!' ]] || continue
    patchelf --set-interpreter "$folder"/ld-linux-*.so.? "$program"
    patchelf --force-rpath --set-rpath "$folder" "$program"
done
rm -rf apt ./*.deb
touch .installed
