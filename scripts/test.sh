#!/usr/bin/env bash
# Installs what is missing, builds, and runs the unit tests and the quick integration tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export NCCL_PROFILER_BUILD=${NCCL_PROFILER_BUILD:-$PWD/build}
tools=${NCCL_PROFILER_CACHE:-$HOME/.cache/nccl-profiler}/tools/bin

scripts/setup.sh
cmake -S . -B "$NCCL_PROFILER_BUILD" -DNCCL_PROFILER_TESTS=ON --log-level=WARNING
cmake --build "$NCCL_PROFILER_BUILD" --parallel "$(nproc)"
for suite in "$NCCL_PROFILER_BUILD"/unit-*; do "$suite"; done
"$tools/pytest" --quiet --numprocesses 2 --dist loadfile -m "not heavy" "$@"
