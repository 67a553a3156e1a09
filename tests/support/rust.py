from pathlib import Path

import pytest
import vllm

BINARY = Path(vllm.__file__).with_name("vllm-rs")
needs_rust = pytest.mark.skipif(
    not BINARY.exists(), reason="this vLLM has no Rust front end"
)
