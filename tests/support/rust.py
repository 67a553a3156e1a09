from pathlib import Path

import pytest
import vllm

from vllm_overlay.bench.server import has_rust_front_end

BINARY = Path(vllm.__file__).with_name("vllm-rs")
needs_rust = pytest.mark.skipif(
    not has_rust_front_end(), reason="this vLLM has no Rust front end"
)
