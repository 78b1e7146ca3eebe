"""The cost model: it walks the steps of a plan, and predicts their time and memory on some hardware."""
