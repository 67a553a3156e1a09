"""Runs the turns that the scheduler plans. `run.py` shows a whole one."""
