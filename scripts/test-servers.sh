#!/usr/bin/env bash
# Installs conda-forge's PostgreSQL 14, 16, 17 and 18, for the tests to trace. They run as nobody
# and can't be moved once installed, so they go outside the checkout, which may be private.
set -euo pipefail
root=/var/cache/pgsonde-test-servers
umask 022
mkdir -p "$root" 2>/dev/null || sudo install -d -o "$(id -un)" "$root"

for major in 14 16 17 18; do
    [[ -f $root/$major/.installed ]] && continue
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "The tests on PostgreSQL 14, 16, 17 and 18 need micromamba, mamba or conda." >&2
        [[ ${CI:-} != true ]]
        exit
    fi
    echo "installing PostgreSQL $major from conda-forge" >&2
    rm -rf "${root:?}/$major"
    "$installer" create --quiet --yes --prefix "$root/$major" --override-channels \
        --channel conda-forge "postgresql=$major" >/dev/null
    touch "$root/$major/.installed"
done
