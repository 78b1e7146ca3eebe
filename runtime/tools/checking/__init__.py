"""Compare a plan's results with one device's, on the user's own ranks and devices."""
