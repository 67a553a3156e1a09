"""Stock, tuned stock and the overlay, side by side over streaming HTTP."""
