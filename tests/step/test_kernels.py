"""Triton's interpreter accepts code that its compiler rejects."""

import os
import subprocess
import sys

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from vllm_overlay.worker.grammar import masks
from vllm_overlay.worker.graphs import begin, logit_rows, record, scale

WIDE = "step num_rows idx_mapping live_idx_mapping last_sampled_tokens positions"
WIDE += " num_tokens token_rows last_tokens steps_left num_drafts draft_tokens indices"
WIDE += " slots logit_positions sampled ranks logprob_ids"
TYPES = dict.fromkeys(WIDE.split(), "*i64") | {"is_padding": "*i1", "logprobs": "*fp32"}
NO_LOGPROBS = dict.fromkeys(["ranks_ptr", "logprob_ids_ptr", "logprobs_ptr"])
PLAIN = {"DECODE_LEN": 1, "counts_ptr": None}
TYPES |= {"logits": "*bf16", "scaled": "*fp32", "temperature": "*fp32"}
VARIANTS = {
    "_scaled_copy_kernel": [{}],
    "_apply_masks_kernel": [{"UNREACHABLE": -2}],
    "_begin_step_kernel": [
        {"NUM_DRAFTS": 0, "draft_tokens_ptr": None},
        {"NUM_DRAFTS": 3, "max_num_reqs": 1},
    ],
    "_logit_rows_kernel": [{"DECODE_LEN": 1}, {"DECODE_LEN": 9}],
    "_record_step_kernel": [
        {"WIDTH": 0, "PADDED_WIDTH": 1} | NO_LOGPROBS | PLAIN,
        {"WIDTH": 1, "PADDED_WIDTH": 1} | PLAIN,
        {"WIDTH": 21, "PADDED_WIDTH": 32, "DECODE_LEN": 4},
    ],
}
for module in begin, logit_rows, record, masks, scale:
    [name] = [name for name in vars(module) if name.endswith("_kernel")]
    kernel = getattr(module, name)
    for variant in VARIANTS[name]:
        constants = variant | {"BLOCK_SIZE": module._BLOCK_SIZE}
        if "NUM_PARKING_IDS" in kernel.arg_names:
            constants["NUM_PARKING_IDS"] = 8
        signature = {
            arg: "constexpr" if arg in constants
            else TYPES.get(arg[:-4], "*i32") if arg.endswith("_ptr") else "i32"
            for arg in kernel.arg_names
        }
        source = ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
        print("compiled", name)
"""


def test_every_kernel_compiles_for_hopper(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    for name in "VLLM_OVERLAY_DEVICE", "TRITON_INTERPRET":
        env.pop(name, None)
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("compiled") == 9
