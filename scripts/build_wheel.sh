#!/usr/bin/env bash
# Usage: scripts/build_wheel.sh [FOLDER [PIP OPTION]...]
# Builds a wheel for other machines into FOLDER (default: dist), tagged with the oldest Linux that it runs on, so that
# pip refuses it on an older one. Needs `pip install auditwheel wheel`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
out=${1:-dist}
python3 -c 'import auditwheel, wheel' 2>/dev/null || {
  echo "build_wheel.sh: run 'pip install auditwheel wheel' first" >&2
  exit 2
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -m pip wheel --no-deps --wheel-dir "$work" "${@:2}" "$root" >&2
audit=$(python3 -m auditwheel show "$work"/*.whl | tr '\n' ' ')
if [[ ! $audit =~ consistent\ with\ the\ following\ platform\ tag:\ \"(manylinux[a-z0-9_]+)\" ]]; then
  echo "build_wheel.sh: the wheel fits no manylinux tag, so use it only on this system. auditwheel says: $audit" >&2
else
  python3 -m wheel tags --remove --platform-tag "${BASH_REMATCH[1]}" "$work"/*.whl >/dev/null
fi
mkdir -p "$out"
wheels=("$work"/*.whl)
mv "${wheels[0]}" "$out/"
echo "$out/${wheels[0]##*/}"
