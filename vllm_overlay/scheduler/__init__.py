"""The engine core's side: planning a turn, and settling it one turn later."""
