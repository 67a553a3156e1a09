"""Asks the server's own code about a model, its flags and this GPU."""

from vllm import EngineArgs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.check.dry_start import ask_dry_runner, make_config
from vllm_overlay.check.size import active_weight_bytes, least_read_ms
from vllm_overlay.check.verdict import Objection, Verdict
from vllm_overlay.reasons import Reason, Scope
from vllm_overlay.support import reasons_against_bursts, why_config_keeps_vllms_graphs
from vllm_overlay.worker.eligibility import models_reasons_against_bursts
from vllm_overlay.worker.graphs.forward import manager_of

_NO_DRY_START = {Reason.PLATFORM, Reason.NOT_GENERATIVE}


def examine(args: EngineArgs, usage: UsageContext) -> Verdict:
    config, device = make_config(args, usage), current_platform.get_device_name()
    reasons = reasons_against_bursts(config)
    if _NO_DRY_START.intersection(reasons):
        return Verdict(args.model, device, reasons=tuple(map(Objection.of, reasons)))

    def ask(runner: GPUModelRunner) -> tuple[CUDAGraphMode, int]:
        reasons.extend(models_reasons_against_bursts(runner, config))
        return manager_of(runner).cudagraph_mode, active_weight_bytes(runner.model)

    mode, num_bytes = ask_dry_runner(args, usage, ask)
    if not mode.has_full_cudagraphs():  # A backend may have ruled them out.
        reasons.append(Reason.NO_FULL_GRAPHS)
    bursts = not reasons
    # What the dry start went without may keep the server to the config's own mode.
    is_held = why_config_keeps_vllms_graphs(config) or Reason.NO_FULL_GRAPHS in reasons
    modes = [mode, config.compilation_config.cudagraph_mode] if is_held else [mode]
    prompt_graphs = all(each.mixed_mode() == CUDAGraphMode.FULL for each in modes)
    if not (prompt_graphs or is_held or any(r.scope is Scope.SERVER for r in reasons)):
        reasons.append(Reason.NO_RAGGED_GRAPHS)
    num_bytes //= config.parallel_config.tensor_parallel_size
    return Verdict(
        args.model,
        device,
        bursts,
        prompt_graphs,
        tuple(map(Objection.of, dict.fromkeys(reasons))),
        _left_to_start_up(config, bursts, prompt_graphs),
        num_bytes,
        least_read_ms(num_bytes),
    )


def _left_to_start_up(
    config: VllmConfig, bursts: bool, prompt_graphs: bool
) -> tuple[str, ...]:
    is_on = bursts or prompt_graphs
    questions = {
        "Whether the weights and the KV cache fit in memory.": True,
        "Whether the graphs pass their self-check on this GPU.": is_on,
        "How many prompt tokens the graphs have room for.": prompt_graphs,
        "Whether the model gets the same attention backend when it is split over "
        "several GPUs. It was built for one here.": config.parallel_config.world_size
        > 1,
    }
    return tuple(question for question, is_open in questions.items() if is_open)
