#!/usr/bin/env bash
# Prints whom a Debian package names as its maker. The project has no mail address of its own.
echo "${DEBFULLNAME:-pgsonde} <${DEBEMAIL:-pgsonde@packages.invalid}>"
