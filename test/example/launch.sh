#!/usr/bin/env bash
# Usage: launch.sh RANKS COMMAND...
# Starts one process per GPU of this machine, with torchrun's variables. When one fails, or on a signal, all are ended.
set -euo pipefail

ranks=$1
shift
trap 'jobs -p | xargs -r kill -KILL 2>/dev/null || true' EXIT
for ((rank = 0; rank < ranks; ++rank)); do
  RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=$ranks "$@" &
done
for ((rank = 0; rank < ranks; ++rank)); do
  wait -n
done
