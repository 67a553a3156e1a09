"""Finds out, in 25 minutes on a GPU, what no other machine can show."""
