#!/usr/bin/env bash
# Usage: scripts/test-upstream.sh [vLLM test files]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
exec python -m tests.upstream.compare "$@"
