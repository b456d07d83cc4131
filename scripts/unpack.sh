#!/usr/bin/env bash
# unpack.sh prometheus|vm: unpacks Debian's Prometheus, or its kernel and BusyBox, under build/.
# Installing them would start a service, or change how this host boots.
set -euo pipefail
home=${PGSONDE_BUILD_DIR:-$(cd "$(dirname "$0")/.." && pwd)/build}/$1
[[ ! -f $home/.installed ]] && command -v apt-cache >/dev/null || exit 0

if [[ $1 == prometheus ]]; then
    packages=(prometheus)
else
    image=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" && $2 ~ /^linux-image/ { print $2 }')
    packages=("$image" busybox-static)
fi
rm -rf "$home"
mkdir -p "$home"
cd "$home"
apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "${packages[@]}"
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
touch .installed
