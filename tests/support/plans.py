"""Short ways to make and read plans in tests."""

import planner
from planner.explain.export import as_json
from planner.plan import compiled_of


def small_spec(cp=2, strategy="ring", ulysses=None, attention=None, **text):
    return {
        "topology": {"cp": cp, "ulysses": ulysses},
        "sequences": {"text": text},
        "attention": {"decoder": {"heads": 4, "kv_heads": 2, "head_dim": 8, "strategy": strategy, **(attention or {})}},
    }


def explained(plan, rank=None):
    """What `planner explain --json` prints, for a plan or a spec."""
    return as_json(compiled_of(plan if isinstance(plan, planner.Plan) else planner.compile(plan)), rank=rank)


def ranges_of(plan, sequence="text"):
    return [[list(pair) for pair in own] for own in explained(plan)["sequences"][sequence]["ranges"]]
