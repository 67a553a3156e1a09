import pytest

from vllm_overlay.bench.server import find_rust_binary

BINARY = find_rust_binary()
needs_rust = pytest.mark.skipif(not BINARY, reason="this vLLM has no Rust front end")
