"""`runtime.attention`, and the program that runs it."""
