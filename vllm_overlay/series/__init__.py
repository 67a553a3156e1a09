"""The patch series and the trees it applies to. Imports neither torch nor vllm."""
