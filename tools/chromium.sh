#!/usr/bin/env bash
# Install the Chromium that the report's tests drive, unless there is one.
#   tools/chromium.sh install
# CHROMIUM names a browser that is not on PATH.
set -euo pipefail

if [[ "${1:-}" != install ]]; then
    echo "usage: tools/chromium.sh install" >&2
    exit 2
fi
for name in ${CHROMIUM:+"$CHROMIUM"} chromium chromium-browser google-chrome; do
    command -v "$name" >/dev/null && exit
done

if [[ $EUID -eq 0 ]] && command -v apt-get >/dev/null; then
    echo "Installing Chromium, for the report's tests"
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq &&
        apt-get install -qq --no-install-recommends chromium fonts-liberation >/dev/null &&
        exit
fi
# Not an error: the other tests can run, and those that need a browser skip (or fail, under CI).
echo "The report's tests need Chromium. Install it (on Debian: sudo apt-get install chromium)," >&2
echo "or set CHROMIUM to the path of Chromium or Chrome." >&2
