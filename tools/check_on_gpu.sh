#!/usr/bin/env bash
# Builds kernelwise with no network, runs tests/cuda on the real GPU, and benchmarks it.
# It stops within ten minutes, and writes nothing outside the results folder and a temporary one.
#
#   tools/check_on_gpu.sh [RESULTS]     by default build/gpu
#
# PYTHON names an interpreter that has CuPy, PyTorch, pytest, hypothesis and kernelwise's
# dependencies. Wheels of any that it lacks may be put in a folder named by WHEELS.
set -euo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/../build/gpu}")
wheels=${WHEELS:+$(realpath "$WHEELS")}
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$results"
export PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}" KERNELWISE_CACHE_DIR="$work/cache"
export PYTHONPYCACHEPREFIX="$work/bytecode" HYPOTHESIS_STORAGE_DIRECTORY="$work/hypothesis"
export PYTHONUNBUFFERED=1

mkdir "$work/site"
if [ -n "$wheels" ]; then
  "$python" -m pip install -q --no-index --no-deps --target "$work/site" "$wheels"/*.whl
fi
"$python" - <<'PYTHON'
import sys
from importlib.util import find_spec

needed = "cupy hypothesis llvmlite ml_dtypes numpy platformdirs pytest rich threadpoolctl torch"
if missing := [name for name in needed.split() if not find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}: install them, or set WHEELS")
PYTHON

# The compiler alone will do, where pip would fetch the build tools.
cp -r src/kernelwise "$work/site"
ask() { "$python" -c "import numpy, sysconfig; print($1)"; }
"${CC:-cc}" -O3 -std=gnu11 -shared -fPIC -pthread -fvisibility=hidden native/*.c \
  -I"$(ask 'sysconfig.get_path("include")')" -I"$(ask 'numpy.get_include()')" \
  -o "$work/site/kernelwise/_kwnative$(ask 'sysconfig.get_config_var("EXT_SUFFIX")')"
"$python" - <<'PYTHON' | tee "$results/gpus.txt"
import sys

import kernelwise as kw

try:
    from kernelwise.backends.cuda.device import every_gpu

    for gpu in every_gpu():
        print(gpu.model, gpu.capability, f"{gpu.processors} processors")
except kw.DeviceError as error:
    sys.exit(str(error))
PYTHON

# The assembler's tests need no GPU, and `make test-cuda` has them.
status=0
timeout 270 "$python" -m pytest -q -p no:cacheprovider --gpu --every-op \
  --deselect tests/cuda/test_assembly.py tests/cuda/test_*.py 2>&1 | tee "$results/tests.txt" || status=$?
timeout $((590 - SECONDS)) "$python" benchmarks/cuda_peers.py 2>&1 | tee "$results/benchmarks.md" || status=$?
exit $status
