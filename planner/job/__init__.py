"""The whole training job: its memory, its step time, and the search for a plan that fits."""
