"""A tensor that has the shape and values of the one-device tensor, while each rank stores only its tokens.

It lives below autograd, so gradients, custom backwards and TorchScript pass through it too. An op with a rule in
`rules/` runs on the rank's part. Any other op gathers its operands, which costs memory and never changes a number.
"""

from runtime.sharded_tensor import rules as rules
