#!/usr/bin/env bash
# Runs the tests of the threaded code under the sanitizers, and the fuzzers for a short, seeded while.
set -euo pipefail

usage() {
  cat <<'USAGE'
Usage: scripts/sanitize.sh [--build-only] [address] [thread] [fuzz]     (default: all three)

  address  the plugin's unit, ABI, safety and call-site tests, and the matcher's, under ASan and UBSan
  thread   its unit, safety and call-site tests, and the matcher's, under ThreadSanitizer
  fuzz     every fuzzer in test/fuzz, for $FUZZ_RUNS inputs (default 1000) from the seed $FUZZ_SEED (default 1),
           or for $FUZZ_SECONDS each if that is set
With --build-only nothing is run.
Builds go to build/sanitize-*, and an input that fails to build/sanitize-fuzz. Run `scripts/setup.sh sanitize` first.
USAGE
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
pytest=${NCCL_PROFILER_CACHE:-$HOME/.cache/nccl-profiler}/tools/bin/pytest
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
cd "$root"
build_only=false
if [[ ${1:-} == --build-only ]]; then build_only=true && shift; fi

# build NAME SANITIZERS TARGETS [CMAKE OPTION]...
build() {
  local folder=build/sanitize-$1 launcher
  launcher=$(command -v ccache || true)
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DNCCL_PROFILER_TESTS=ON -DNCCL_PROFILER_SANITIZE="$2" \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -D_GLIBCXX_ASSERTIONS" -DCMAKE_CXX_COMPILER_LAUNCHER="$launcher" "${@:4}" >/dev/null
  # shellcheck disable=SC2086
  ninja -C "$folder" --quiet -j "$jobs" $3
}

# Sanitizers of this age cannot cope with the wider address randomisation of newer kernels.
without_aslr() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

# test_plugin NAME SANITIZERS TEST FILE...
test_plugin() {
  build "$1" "$2" "plugin plugin-host unit-plugin unit-match" -DCMAKE_CXX_COMPILER=g++
  if $build_only; then return; fi
  without_aslr "build/sanitize-$1/unit-plugin"
  without_aslr "build/sanitize-$1/unit-match"
  NCCL_PROFILER_BUILD=build/sanitize-$1 without_aslr "$pytest" -q -n 2 -m "not heavy" "${@:3}"
}

# fuzz_one NAME [ABI VERSION]
fuzz_one() {
  local folder=$PWD/build/sanitize-fuzz name=$1 version=${2:-}
  local work=$folder/run-$name$version
  rm -rf "$work" && mkdir -p "$work/corpus"
  # With this much code, the entropic schedule's bookkeeping takes most of the time.
  local options=(-seed="${FUZZ_SEED:-1}" -runs="${FUZZ_RUNS:-1000}" -len_control=0 -entropic=0 -artifact_prefix="$folder/")
  if [[ -n ${FUZZ_SECONDS:-} ]]; then options+=(-runs=-1 -max_total_time="$FUZZ_SECONDS" -timeout=20); fi
  if [[ -f test/fuzz/$name.dict ]]; then options+=(-dict="$PWD/test/fuzz/$name.dict"); fi
  if [[ -d test/fuzz/$name ]]; then cp -r "test/fuzz/$name/." "$work/corpus"; fi
  (cd "$work" && FUZZ_ABI=$version without_aslr "../fuzz-$name" "${options[@]}" corpus >log 2>&1) ||
    { tail -n 60 "$work/log" && return 1; }
  echo "fuzz-$name${version:+, ABI v$version}: $(grep -a DONE "$work/log")"
}

fuzz() {
  # Optimising doubles the time to compile, which only a long run earns back.
  local quick=(-DCMAKE_CXX_FLAGS_RELEASE="-O0 -D_GLIBCXX_ASSERTIONS")
  if [[ -n ${FUZZ_SECONDS:-} ]]; then quick=(); fi
  build fuzz address,undefined fuzzers -DCMAKE_CXX_COMPILER=clang++ -DNCCL_PROFILER_FUZZ=ON "${quick[@]}"
  if $build_only; then return; fi
  export -f fuzz_one without_aslr
  find test/fuzz -name '*_fuzzer.cpp' ! -name 'callback_*' -printf '%f\n' | sed 's/_fuzzer.cpp//' |
    cat - <(printf 'callback %s\n' 1 3 4 5 6 7) | xargs -L 1 -P "$jobs" bash -c 'fuzz_one "$@"' fuzz_one
}

(($#)) || set -- address thread fuzz
for part in "$@"; do
  case $part in
    address) test_plugin address address,undefined test/integration/test_{plugin_{abi,settings,stamps,safety},call_sites}.py ;;
    thread) test_plugin thread thread test/integration/test_{plugin_safety,call_sites}.py ;;
    fuzz) fuzz ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
  esac
done
