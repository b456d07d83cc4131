#!/usr/bin/env bash
# Installs pg-lock-tracer under build/peer, for the benchmark that compares with it.
set -euo pipefail
home=${PGSONDE_BUILD_DIR:-$(cd "$(dirname "$0")/.." && pwd)/build}/peer
[[ -f $home/.installed ]] && exit 0

rm -rf "$home"
# BCC's Python module is a system package.
/usr/bin/python3 -m venv --system-site-packages "$home"
"$home/bin/pip" install --quiet pg-lock-tracer==0.7.1
touch "$home/.installed"
