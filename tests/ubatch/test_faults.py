import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("is_patched", [False, True])
def test_stock_has_all_six_faults_and_the_overlay_none(unpatched, is_patched):
    env = os.environ | {"VLLM_OVERLAY_DEVICE": "host", "VLLM_OVERLAY": "1"}
    if not is_patched:
        env["PYTHONPATH"] = str(unpatched)
    command = [sys.executable, Path(__file__).with_name("faults.py")]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    faults = json.loads(result.stdout.splitlines()[-1])
    assert len(faults) == 6
    assert faults == dict.fromkeys(faults, not is_patched)
