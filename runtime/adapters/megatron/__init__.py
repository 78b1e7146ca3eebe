"""Attention for Megatron-Core and MindSpeed. They keep the model, the groups, the schedules and the gradients."""
