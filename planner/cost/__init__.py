"""The cost model: it simulates the steps of a plan, and predicts their time and memory on some hardware."""
