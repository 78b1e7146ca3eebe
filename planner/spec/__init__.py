"""From a file, a name or a dict to a checked spec."""
