# Shared by the scripts in this folder. Source it, then call select_series.
# shellcheck shell=bash disable=SC2034

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
build_root=${PGSONDE_BUILD_DIR:-$(dirname "$here")/build}

version='' sha256='' debian_suites=''

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }

# select_series MAJOR FLAVOR: sets major, flavor, patches (in order) and the release's variables.
select_series() {
    major=${1:-} flavor=${2:-}
    [[ $major =~ ^[0-9]+$ && -f $here/$major/release ]] || die "PG must be 15 or 18, not '$major'"
    # shellcheck source=/dev/null
    . "$here/$major/release"
    shopt -s nullglob
    case $flavor/$major in
        stock/*) patches=() ;;
        patched/*) patches=("$here/$major"/*.patch) ;;
        compact-wal/18)
            local own=("$here/18/compact-wal"/*.patch)
            patches=("$here/18"/*.patch "${own[@]:0:${PG_WAL_PATCHES:-${#own[@]}}}")
            ;;
        compact-wal/*) die "the compact-wal flavor exists only for PG=18" ;;
        *) die "FLAVOR must be stock, patched or compact-wal, not '$flavor'" ;;
    esac
    local at
    for at in "${!patches[@]}"; do
        [[ ${PG_BEFORE:-} && ${patches[at]##*/} == *$PG_BEFORE* ]] || continue
        patches=("${patches[@]:0:at}")
        break
    done
}

# unpack TARBALL TREE: extracts the release afresh, and enters it.
unpack() {
    rm -rf "$2"
    mkdir -p "$2"
    tar -xjf "$1" -C "$2" --strip-components=1 --no-same-owner
    cd "$2" || exit
}

# A stable suite gets a new minor release through its security suite first.
suites_with_security() {
    local suite
    for suite in $debian_suites; do
        [[ $suite == forky || $suite == sid ]] || echo "$suite-security"
        echo "$suite"
    done
}

does_not_apply() { die "$(basename "$1") does not apply to $(basename "$2"); the series is tested on $version"; }
