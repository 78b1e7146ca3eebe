"""The spec's `memory` section in a wrapped model: checkpoints, their offload, and the MLP in tiles."""
