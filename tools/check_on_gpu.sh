#!/usr/bin/env bash
# Installs kernelwise in a temporary folder with no network, runs tests/cuda on the real GPU, and
# benchmarks it. Each stage leaves a file in RESULTS as it goes, and summary.txt says how it ended.
#
#   tools/check_on_gpu.sh [--rehearse] [RESULTS]     by default build/gpu or build/rehearsal
#
# --rehearse       uses the test device in place of the GPU, CuPy and PyTorch
# PYTHON           an interpreter with the packages that are named below
# WHEELS           a folder with wheels of any that it lacks
# LIMIT            the seconds after which it stops; by default it ends within ten minutes
# TEST_ARGS        more arguments for pytest, in place of --every-op
# BENCHMARK_ARGS   more arguments for benchmarks/cuda_peers.py
set -euo pipefail
packages="hypothesis llvmlite ml_dtypes numpy onnx pip pytest pytest-xdist rich scikit-build-core"
packages+=" threadpoolctl xxhash"
if [ "${1:-}" = --rehearse ]; then
  shift
  folder=rehearsal where="Emulated on the test device. No GPU ran this."
  stand_ins=tests/cuda/device device_args=() benchmark=tests/cuda/rehearse_benchmark.py
else
  folder=gpu where="Not emulated. gpus.txt names the GPUs, if any were found."
  stand_ins="" device_args=(--gpu) benchmark=benchmarks/cuda_peers.py
fi
results=$(realpath -m "${1:-$(dirname "$0")/../build/$folder}")
wheels=${WHEELS:+$(realpath "$WHEELS")}
python=$(realpath -s "$(command -v "${PYTHON:-python3}")")
limit=${LIMIT:-570}
read -ra test_args <<<"${TEST_ARGS:---every-op}"
read -ra benchmark_args <<<"${BENCHMARK_ARGS:-}"
cd "$(dirname "$0")/.."
work=$(mktemp -d)
export PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export KERNELWISE_CACHE_DIR="$work/cache" HYPOTHESIS_STORAGE_DIRECTORY="$work/hypothesis"
# The tests make an error of any warning, and other pytest plug-ins give some.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

mkdir -p "$results"
rm -f "$results"/{packages.txt,wheels.txt,build.txt,gpus.txt,tests.txt,benchmarks.md}
echo "$where" | tee "$results/summary.txt"
trap 'rm -rf "$work"; echo; cat "$results/summary.txt"' EXIT

# stage FILE PERCENT COMMAND...: the command is stopped when that share of the limit has passed.
stage() {
  local file=$1 start=$SECONDS allowed=$((limit * $2 / 100 - SECONDS)) code=0 outcome
  shift 2
  printf '%s\n\n' "$where" >"$results/$file"
  if ((allowed > 0)); then
    # An interrupt lets pytest report the failures so far.
    timeout --signal INT --kill-after 15 "$allowed" "$@" 2>&1 | tee -a "$results/$file" || code=$?
  else
    code=124
  fi
  case $code in
    0) outcome=passed ;;
    124 | 137) outcome="ran out of time" ;;
    *) outcome="failed with status $code" ;;
  esac
  echo "$file: $outcome, after $((SECONDS - start)) s" >>"$results/summary.txt"
  return $code
}

install=("$python" -m pip install --no-index --no-deps --no-build-isolation --no-cache-dir)
install+=(--disable-pip-version-check --target "$work/site")
if [ -n "$wheels" ]; then
  stage wheels.txt 30 "${install[@]}" "$wheels"/*.whl
fi

# shellcheck disable=SC2086
stage packages.txt 30 "$python" -c '
import sys
from importlib.metadata import distributions

print("Python", sys.version)
missing = []
for name in sys.argv[1:]:
    found = next(iter(distributions(name=name)), None)
    print(name, found.version if found else "is missing")
    missing += [] if found else [name]
if missing:
    sys.exit(f"{sys.executable} lacks " + ", ".join(missing) + ": install them, or set WHEELS")
' $packages

stage build.txt 30 "${install[@]}" .

stage gpus.txt 40 env PYTHONPATH="${stand_ins:+$stand_ins:}$PYTHONPATH" "$python" -c '
import cupy, torch, kernelwise
from kernelwise.backends.cuda.device import every_gpu

print(kernelwise.__file__, cupy.__file__, torch.__file__, sep="\n")
for gpu in every_gpu():
    print(gpu.model, gpu.capability, f"{gpu.processors} processors")
'

# The assembler's tests and the script's own need no GPU, and `make test-cuda` has them.
tests=()
for file in tests/cuda/test_*.py; do
  [[ $file =~ test_(assembly|check_script).py ]] || tests+=("$file")
done
status=0
stage tests.txt 50 "$python" -m pytest -v --tb=short -p no:cacheprovider -p xdist.plugin \
  -n auto --maxprocesses 8 --dist worksteal "${device_args[@]}" "${test_args[@]}" "${tests[@]}" ||
  status=$?
# The last twentieth is for the case that is running by then, and for the targets.
stage benchmarks.md 100 "$python" "$benchmark" --seconds $((limit * 95 / 100 - SECONDS)) \
  "${benchmark_args[@]}" || status=$?
exit $status
