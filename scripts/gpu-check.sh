#!/usr/bin/env bash
# Usage: scripts/gpu-check.sh [PART...]    With no part it runs all; `list` names them.
# A part starts few servers, to fit a short loan of a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-suite-results}

parts=(tests-{1,2,3} verify-{1,2})
for deployment in qwen3-0.6b qwen3-1.7b-eagle3 llama3-8b llama3-8b-eagle3 latency; do
  parts+=("$deployment"/{stock,tuned,overlay})
done
if [ "${1:-}" = list ]; then
  printf '%s\n' "${parts[@]}"
  exit
fi

# $PYTHON_WITH_VLLM names an interpreter that already has vLLM and this package.
if [ -z "${PYTHON_WITH_VLLM:-}" ]; then source scripts/setup.sh; fi
python=${PYTHON_WITH_VLLM:-python}
"$python" -m vllm_overlay apply
if [ "${VLLM_OVERLAY_DEVICE:-}" != host ]; then
  "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No GPU is visible.")'
fi

run() {
  case $1 in
    tests-[123])
      "$python" -m pytest -m cuda --collect-only -q | grep :: | sed -n "${1#tests-}~3p" |
        xargs --delimiter '\n' "$python" -m pytest -m cuda
      ;;
    verify-[12])
      "$python" -m vllm_overlay.bench.models qwen3-0.6b "$out/models" &&
        "$python" -m vllm_overlay verify "$out/models/qwen3-0.6b" --only-pass "${1#verify-}" \
          --load-format peaked --worker-extension-cls vllm_overlay.bench.gpu_probe.GpuProbe
      ;;
    *) "$python" -m vllm_overlay bench --suite "$out" --only "$1" ;;
  esac
}

if [ $# -gt 0 ]; then parts=("$@"); fi
mkdir -p "$out"
failed=()
for part in "${parts[@]}"; do
  SECONDS=0
  run "$part" 2>&1 | tee "$out/${part//\//-}.log" || failed+=("$part")
  echo "== $part took $SECONDS s"
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
