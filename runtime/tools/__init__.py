"""The `runtime` command: checks and calibration."""
