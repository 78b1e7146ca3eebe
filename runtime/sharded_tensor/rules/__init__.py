"""The ops that run on a rank's own part. Importing a module here registers its rules.

docs/contributing.md says how to add one, and tests/runtime/sharded_tensor/test_rules.py tries each on real ranks.
"""

from runtime.sharded_tensor.rules import indexing, joins, partial, pointwise, products, reductions, views

__all__ = ["indexing", "joins", "partial", "pointwise", "products", "reductions", "views"]
