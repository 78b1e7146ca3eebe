"""Split a plain `nn.Module` that calls `F.scaled_dot_product_attention`.

Nothing is known of such a model's code, so its activations carry the plan. A `Shard` holds a rank's tokens and
stands for the whole tensor: it reports the whole shape, an operation that treats each token alone runs on the
rank's tokens, and any other gets the gathered sequence. So positions, masks, shifts and means need no special
care, and a recomputation finds its batch in its own inputs.
"""
