#!/usr/bin/env bash
# Usage: live.sh CACHE
# Unpacks promtool from Debian's package, because installing that would start a Prometheus server.
set -euo pipefail

if command -v promtool >/dev/null || [[ -x $1/live/promtool ]]; then exit; fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
apt-get -qq download prometheus
dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x ./usr/bin/promtool
install -D usr/bin/promtool "$1/live/promtool"
