"""Runs vLLM's own tests with the patches, and fails if any passes only without them.

The test that a fix adds must pass with the fixes, and fail on the base.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import snapshot_download

from tests.support.models import VOCAB_SIZE, make_tokenizer
from vllm_overlay.cli import main
from vllm_overlay.series.git import BASE_REF, git

FILES = tomllib.loads(Path(__file__).with_name("files.toml").read_text())
HAS_GPU = torch.cuda.device_count() > 0
# With no GPU, these models' configs are enough for the tests that can run.
STUBS = {
    (LLAVA := "llava-hf/llava-1.5-7b-hf"): hf.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"], image_token_index=VOCAB_SIZE
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": hf.Qwen3NextConfig(
        architectures=["Qwen3NextForCausalLM"]
    ),
    "facebook/opt-125m": hf.OPTConfig(architectures=["OPTForCausalLM"]),
    "Qwen/Qwen3-0.6B": hf.Qwen3Config(architectures=["Qwen3ForCausalLM"]),
}
ENV = dict(
    VLLM_OVERLAY="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    PYTHONPATH=str(Path(__file__).parent),
)
if not HAS_GPU:
    ENV |= dict(VLLM_OVERLAY_DEVICE="host", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
# These run kernels or whole engines, or need a tokenizer that has no stub.
NEED_A_GPU = {
    "distributed/test_custom_all_reduce.py",
    "detokenizer/test_leading_space_tokens.py",
    "detokenizer/test_min_tokens.py",
    "reasoning/test_base_thinking_reasoning_parser.py",
    "tool_parsers/test_hermes_tool_parser.py",
    "v1/attention/test_attention_backends.py",
    "v1/engine/test_engine_core.py",
    "v1/engine/test_engine_core_client.py",
    "v1/executor/test_executor.py",
}


def outcomes(checkout, tests, in_parallel=False):
    """Each test's id, or that of a file that does not import, and whether it passed."""
    if not tests:
        return {}
    log = checkout / ".git" / "outcomes.jsonl"
    log.write_text("")
    flags = "-p outcome_log -q --tb=no -rN --disable-warnings"
    flags += " --continue-on-collection-errors"
    flags += " --timeout=900" if HAS_GPU else " --timeout=90"
    if in_parallel and not HAS_GPU:  # For a few tests, a worker's start costs more.
        flags += " -n2 --dist=loadfile"
    command = [sys.executable, "-m", "pytest", *flags.split()]
    env = os.environ | ENV | {"OUTCOME_LOG": str(log)}
    subprocess.run([*command, *tests], cwd=checkout, env=env, check=False)
    found = {}
    for test, passed in map(json.loads, log.read_text().splitlines()):
        found[test] = found.get(test, True) and passed
    return found


def write_stubs(checkout):
    """A folder with a model's name stands in for that model."""
    gpt2 = snapshot_download(
        "openai-community/gpt2", allow_patterns=["*.json", "*.txt"]
    )
    for name in "gpt2", "openai-community/gpt2", "meta-llama/Llama-3.2-1B":
        shutil.copytree(gpt2, checkout / name)
    for name, config in STUBS.items():
        config.save_pretrained(checkout / name)
        make_tokenizer().save_pretrained(checkout / name)
    tokenizer = make_tokenizer(markers=["<image>"])
    images = hf.CLIPImageProcessor(size=336, crop_size=336)
    processor = hf.LlavaProcessor(images, tokenizer, 14, "default")
    processor.num_additional_image_tokens = 1
    processor.save_pretrained(checkout / LLAVA)


def tests_of_fixes(checkout):
    """The files that the patches add to vLLM's tests."""
    added = "diff", "--name-only", "--diff-filter=A", BASE_REF, "HEAD", "--", "tests"
    return git(checkout, *added).split()


def compare(checkout, tests):
    """Returns the faults. The base runs only what could show one."""
    own_files = [name for name in tests_of_fixes(checkout) if name in tests]
    patched = outcomes(checkout, tests, in_parallel=True)
    own = [test for test in patched if test.partition("::")[0] in own_files]
    suspects = [test for test in patched if not patched[test] and test not in own]
    print(f"With the patches, {sum(patched.values())} of {len(patched)} pass.")
    if not any(patched.values()):
        sys.exit("No test passed, so nothing was compared.")

    last_fix = git(checkout, "log", "-1", "--format=%H", "--grep=^Patch-Group: fixes$")
    git(checkout, "checkout", "--quiet", last_fix.strip())
    fixed = outcomes(checkout, own_files)
    git(checkout, "restore", "--source", BASE_REF, "vllm")
    base = outcomes(checkout, suspects + own_files)
    if suspects and not base:
        sys.exit("The tests did not run on the base.")
    print(f"{len(own)} are the fixes' own, from {len(own_files)} files.")

    ran = {test.partition("::")[0] for test in own}
    faults = {
        "passes only without the patches": [x for x in suspects if base.get(x)],
        "has no test": [name for name in own_files if name not in ran],
        "fails with the whole series": [x for x in own if not patched[x]],
        "fails with the fixes alone": [x for x in own if not fixed.get(x)],
        # A file that does not import there shows no bug.
        "does not run and fail on the base": [x for x in own if base.get(x, True)],
    }
    return [f"{test} {fault}" for fault, found in faults.items() for test in found]


if __name__ == "__main__":
    names = set().union(*FILES.values()) - (set() if HAS_GPU else NEED_A_GPU)
    listed = [f"tests/{name}" for name in sorted(names)]
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch, "vllm")
        if status := main(["checkout", str(checkout)]):
            sys.exit(status)
        if not HAS_GPU:
            write_stubs(checkout)
        faults = compare(checkout, sys.argv[1:] or listed + tests_of_fixes(checkout))
    print(f"{len(faults)} faults.", *faults, sep="\n")
    sys.exit(bool(faults))
