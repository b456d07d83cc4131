#!/usr/bin/env bash
# Builds the newest libbpf that Debian has in build/libbpf. Its package needs a newer C library.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
home=${PGSONDE_BUILD_DIR:-$(dirname "$scripts")/build}/libbpf
[[ ! -f $home/.installed ]] || exit 0

rm -rf "$home"
mkdir -p "$home/source"
cd "$home/source"
"$scripts/apt-suite.sh" sid source --download-only libbpf
tar -xf libbpf_*.orig.tar.*z --strip-components=1
make -s -C src -j"$(nproc)" "PREFIX=$home" "LIBDIR=$home/lib" install install_uapi_headers >/dev/null
cd "$home"
rm -rf source
touch .installed
