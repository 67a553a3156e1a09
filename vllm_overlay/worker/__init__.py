"""A worker's side: one subclass of vLLM's model runner, and what it runs turns with."""
