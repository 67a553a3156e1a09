#!/usr/bin/env bash
# Usage: scripts/serve.sh MODEL [vllm serve flags]
set -euo pipefail
source "$(dirname "$0")/setup.sh"

if [ -z "${VLLM_OVERLAY_DEVICE:-}" ] && ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "No GPU is visible: using the host platform, a slow emulation for trying and testing." >&2
  export VLLM_OVERLAY_DEVICE=host
fi
exec vllm serve "$@"
