from vllm.logger import init_logger

# Under "vllm", so that vLLM's logging settings apply.
logger = init_logger("vllm.overlay")
