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

# Uses a private sources list and state folder, so the host's apt configuration stays as it is.
from_debian() {
    local mirror suite original
    command -v apt-get >/dev/null || return 1
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ $mirror ]] || { say "apt knows no Debian mirror; run apt-get update"; return 1; }
    mkdir -p "$scratch/lists/partial" "$scratch/apt"
    local apt=(apt-get -qq -o "Dir::Etc::sourcelist=$scratch/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch/apt" -o "APT::Sandbox::User=$(id -un)")
    for suite in $debian_suites; do
        echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
            >"$scratch/sources.list"
        "${apt[@]}" update >&2 || continue
        (cd "$scratch" && "${apt[@]}" source --download-only "postgresql-$major" >&2) || continue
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
