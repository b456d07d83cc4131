#!/usr/bin/env bash
# Installs conda-forge's PostgreSQL 14, 16, 17 and 18, for the tests to trace, a minor release of
# 15 that still wrote multixacts the old way, and one of 17 that misspelt their wait events. They run
# as nobody and can't be moved once installed, so they go outside the checkout, which may be private.
set -euo pipefail
root=/var/cache/pgsonde-test-servers
umask 022
mkdir -p "$root" 2>/dev/null || sudo install -d -o "$(id -un)" "$root"

for release in 14 15.8 16 17.5 17 18; do
    [[ -f $root/$release/.installed ]] && continue
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "The tests on PostgreSQL 14, 16, 17 and 18 need micromamba, mamba or conda." >&2
        [[ ${CI:-} != true ]]
        exit
    fi
    echo "installing PostgreSQL $release from conda-forge" >&2
    rm -rf "${root:?}/$release"
    "$installer" create --quiet --yes --prefix "$root/$release" --override-channels \
        --channel conda-forge "postgresql=$release" >/dev/null
    touch "$root/$release/.installed"
done
