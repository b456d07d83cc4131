#!/usr/bin/env bash
# Installs pg-lock-tracer under build/peer, for the benchmark that compares with it.
set -euo pipefail
home=${PGSONDE_BUILD_DIR:-$(cd "$(dirname "$0")/.." && pwd)/build}/peer
[[ -f $home/.installed ]] && exit 0

rm -rf "$home"
# BCC's Python module is a system package.
/usr/bin/python3 -m venv --system-site-packages "$home"
"$home/bin/pip" install --quiet pg-lock-tracer==0.7.1

# BCC compiles against kernel headers, and the running kernel may have none. Debian's will do.
mkdir -p "$home/kernel" "$home/headers"
cd "$home/headers"
depends() { apt-cache depends "$1" | awk '$1 == "Depends:" && $2 ~ /^linux-headers/ { print $2 }'; }
specific=$(depends "linux-headers-$(dpkg --print-architecture)")
for package in "$(depends "$specific")" "$specific"; do
    apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$package"
    dpkg-deb --extract "$package"_*.deb .
    cp -r "usr/src/$package/include" "usr/src/$package/arch" "$home/kernel"
done
cd "$home"
rm -rf headers
touch .installed
