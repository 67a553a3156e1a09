"""`vllm-overlay check`: what a server would turn on, before it is deployed."""
