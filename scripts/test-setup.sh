#!/usr/bin/env bash
# test-setup.sh [suites]: gets every server that the tests trace. With `suites`, it also builds both
# series with assertions and runs PostgreSQL's suites. Those often sleep, so the rest runs in their gaps.
set -euo pipefail
cd "$(dirname "$0")/.."

for major in 15 18; do patched-pg/fetch.sh "$major" >/dev/null; done
scripts/test-servers.sh
scripts/bcc-headers.sh
scripts/unpack.sh prometheus

(for major in 15 18; do nice -n 19 patched-pg/build.sh "$major" patched; done) &
builds=$!
status=0
if [[ ${1:-} == suites ]]; then
    { patched-pg/check.sh 15 patched && patched-pg/check.sh 18 patched; } || status=$?
fi
wait "$builds"
exit "$status"
