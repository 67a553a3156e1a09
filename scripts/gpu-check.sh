#!/usr/bin/env bash
# Usage: scripts/gpu-check.sh [PART...] [options] | list | report FILE...
# See docs/gpu-check.md. $PYTHON_WITH_VLLM names an interpreter that already has vLLM
# and this package.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-suite-results}

case ${1:-} in
  list | -h | --help) exec "${PYTHON_WITH_VLLM:-${PYTHON:-python3}}" -m vllm_overlay.gpu_check "$1" ;;
esac
if [ -z "${PYTHON_WITH_VLLM:-}" ]; then
  source scripts/setup.sh
else
  "$PYTHON_WITH_VLLM" -m vllm_overlay apply
fi
mkdir -p "$out"
# The check takes this shell's place, so that a signal reaches it.
exec "${PYTHON_WITH_VLLM:-python}" -u -m vllm_overlay.gpu_check "$@" \
  > >(trap '' INT TERM && exec tee -a "$out/check.log") 2>&1
