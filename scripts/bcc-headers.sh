#!/usr/bin/env bash
# BCC compiles against kernel headers, and the running kernel may have none. Debian's will do for
# programs that read no kernel structure. This unpacks them in build/kernel, for BCC_KERNEL_SOURCE.
set -euo pipefail
home=${PGSONDE_BUILD_DIR:-$(cd "$(dirname "$0")/.." && pwd)/build}/kernel
[[ ! -f $home/.installed ]] && command -v apt-cache >/dev/null || exit 0

rm -rf "$home"
mkdir -p "$home/packages"
cd "$home/packages"
depends() { apt-cache depends "$1" | awk '$1 == "Depends:" && $2 ~ /^linux-headers/ { print $2 }'; }
specific=$(depends "linux-headers-$(dpkg --print-architecture)")
for package in "$(depends "$specific")" "$specific"; do
    apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$package"
    dpkg-deb --extract "$package"_*.deb .
    cp -r "usr/src/$package/include" "usr/src/$package/arch" "$home"
done
cd "$home"
rm -rf packages
touch .installed
