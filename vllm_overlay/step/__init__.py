"""The worker's side: the graphed decode step, and what may use it."""
