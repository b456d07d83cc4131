#!/usr/bin/env bash
# fetch.sh MAJOR: put a verified PostgreSQL release tarball in the cache, and print its path.
#
# PG_SOURCE is "upstream", "debian" or, by default, both in that order. Upstream has the tested
# minor release. Debian keeps only its current one, which apt verifies by the archive's signature.
set -euo pipefail
# shellcheck source=patched-pg/common.sh
. "$(dirname "$0")/common.sh"
select_series "${1:-}" stock

cache=$build_root/cache
mkdir -p "$cache"
scratch=$(mktemp -d "$cache/fetch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

digest() { sha256sum "$1" | cut -d' ' -f1; }

from_upstream() {
    local name=postgresql-$version.tar.bz2
    local url=${PG_MIRROR:-https://ftp.postgresql.org/pub/source}/v$version/$name
    curl --fail --silent --show-error --location --connect-timeout 10 -o "$scratch/$name" "$url" &&
        fetched=$scratch/$name
}

from_debian() {
    local suite original
    command -v apt-get >/dev/null || return 1
    for suite in $debian_suites; do
        (cd "$scratch" && "$here/../scripts/apt-suite.sh" "$suite" source --download-only "postgresql-$major" >&2) ||
            continue
        for original in "$scratch/postgresql-${major}_"*.orig.tar.bz2; do
            fetched=$scratch/postgresql-$(basename "${original##*_}" .orig.tar.bz2).tar.bz2
            mv "$original" "$fetched"
            return 0
        done
    done
    return 1
}

tested=$cache/postgresql-$version.tar.bz2
for cached in "$tested" "$cache/postgresql-$major".*.tar.bz2; do
    [[ -f $cached && -f $cached.sha256 ]] || continue
    if [[ $(digest "$cached") == "$(cat "$cached.sha256")" ]]; then
        echo "$cached"
        exit 0
    fi
    say "$cached is damaged; fetching it again"
    rm -f "$cached" "$cached.sha256"
done

fetched=
for source in ${PG_SOURCE:-upstream debian}; do
    [[ $source == upstream || $source == debian ]] || die "PG_SOURCE must be upstream or debian"
    say "fetching the PostgreSQL $major source from $source"
    "from_$source" && break
done
[[ $fetched ]] || die "could not fetch PostgreSQL $major. Set PG_MIRROR to a URL that holds v$version/$(basename "$tested")"

target=$cache/$(basename "$fetched")
if [[ $target != "$tested" ]]; then
    say "warning: got $(basename "$target"); the series is tested on $version"
elif [[ $(digest "$fetched") != "$sha256" ]]; then
    die "$(basename "$target") does not have the checksum in patched-pg/$major/release"
fi
digest "$fetched" >"$target.sha256"
mv "$fetched" "$target"
echo "$target"
