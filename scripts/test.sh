#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest flags]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
exec pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
