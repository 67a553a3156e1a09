"""Runs vLLM's own tests with the patches, and fails if any passes only without them."""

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
) | ({} if HAS_GPU else dict(VLLM_OVERLAY_DEVICE="host", HF_HUB_OFFLINE="1"))
# These run kernels or whole engines.
NEED_A_GPU = {
    "distributed/test_custom_all_reduce.py",
    "detokenizer/test_min_tokens.py",
    "v1/attention/test_attention_backends.py",
    "v1/engine/test_engine_core.py",
    "v1/engine/test_engine_core_client.py",
    "v1/executor/test_executor.py",
}


def outcomes(checkout, tests):
    """Each test's id, or that of a file that does not import, and whether it passed."""
    log = checkout / ".git" / "outcomes.jsonl"
    log.write_text("")
    flags = "-p outcome_log -q --tb=no -rN --disable-warnings"
    flags += " --continue-on-collection-errors"
    flags += " --timeout=900" if HAS_GPU else " --timeout=90 -n2 --dist=loadfile"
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


def compare(checkout, tests):
    """The base runs only what did not pass with the patches."""
    patched = outcomes(checkout, tests)
    suspects = [test for test, passed in patched.items() if not passed]
    print(f"With the patches, {len(patched) - len(suspects)} of {len(patched)} pass.")
    if len(suspects) == len(patched):
        sys.exit("No test passed, so nothing was compared.")
    git(checkout, "checkout", "--quiet", BASE_REF)
    base = outcomes(checkout, suspects) if suspects else {}
    if suspects and not base:
        sys.exit("The tests did not run on the base.")
    return [test for test, passed in base.items() if passed]


if __name__ == "__main__":
    names = set().union(*FILES.values()) - (set() if HAS_GPU else NEED_A_GPU)
    listed = [f"tests/{name}" for name in sorted(names)]
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch, "vllm")
        if status := main(["checkout", str(checkout)]):
            sys.exit(status)
        if not HAS_GPU:
            write_stubs(checkout)
        broken = compare(checkout, sys.argv[1:] or listed)
    print(f"{len(broken)} pass only without the patches.", *broken, sep="\n")
    sys.exit(bool(broken))
