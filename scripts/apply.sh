#!/usr/bin/env bash
# Usage: scripts/apply.sh DEST [--from GIT_URL_OR_CLONE_OR_ARCHIVE]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
exec vllm-overlay checkout "$@"
