"""Takes the host out of vLLM's decode loop. Importing this package imports nothing."""
