#!/usr/bin/env bash
# Unpacks Debian 13 for arm64 in build/arm64/root: its kernel, libbpf, Python and PostgreSQL 17. The
# headers of Debian's other PostgreSQL versions for arm64 go beside those of 17.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
home=${PGSONDE_BUILD_DIR:-$(dirname "$scripts")/build}/arm64
[[ ! -f $home/.installed ]] || exit 0

rm -rf "$home"
mkdir -p "$home"/root/usr/{bin,sbin,lib} "$home"/root/{proc,sys,dev,tmp,etc}
cd "$home"
ln -s usr/{bin,sbin,lib} root
"$scripts/apt-suite.sh" trixie/arm64 install --download-only --no-install-recommends \
    python3 postgresql-17 libbpf-dev busybox-static dash
kernel=$("$scripts/apt-suite.sh" trixie/arm64 --simulate install linux-image-arm64 |
    awk '$1 == "Inst" && $2 ~ /^linux-image-[0-9][^-]*-arm64$/ { print $2 }')
"$scripts/apt-suite.sh" trixie/arm64 download "$kernel" postgresql-server-dev-17
"$scripts/apt-suite.sh" bookworm/arm64 download postgresql-server-dev-15
"$scripts/apt-suite.sh" sid/arm64 download postgresql-server-dev-18
for package in apt/archives/*.deb ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C root
done
printf '%s\n' root:x:0:0::/:/bin/sh nobody:x:65534:65534::/:/bin/false >root/etc/passwd
rm -rf apt ./*.deb
touch .installed
