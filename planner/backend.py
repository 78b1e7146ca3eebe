"""What the runtime uses of the planner, besides its public names. None of it is public, and all of it may change."""

from planner.binding.feature_routing import FeatureRouting, Features
from planner.binding.mixers import groups_of, halo_of, pieces_of, states_of, window_of
from planner.binding.moves import home_layout, moved_tokens
from planner.binding.prefixes import PADDING, Fold, fold, interleaved_layout, unfold_step
from planner.binding.reshard import all_to_all_step, gather_step
from planner.compiled import Compiled
from planner.cost.counts import LayerStats, imbalance
from planner.cost.machine import LARGE_BLOCK, Floats, Work, pair_flops
from planner.cost.moves import on_device
from planner.cost.packing import Packer, document_costs
from planner.errors import SpecError, either, printable, suggest
from planner.handles import owner_of
from planner.ir.bands import ALL_ROWS
from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, expand, ints
from planner.ir.steps import Attend, Expand, Merge, Messages, ShardSpec, Step, Transfer, Value
from planner.job.as_run import as_run, differences, next_setting, priced
from planner.job.estimate import Job
from planner.job.fit import Keys
from planner.masks.structured import tree_of
from planner.plan import compiled_of
from planner.schedule.actions import actions
from planner.schedule.passes import Pass
from planner.schedule.pieces import NOWHERE, Pieces
from planner.spec import values
from planner.spec.config_sizes import config_sizes, stored_bits
from planner.spec.files import write_whole
from planner.spec.hardware import FORMAT, VERSION, Hardware
from planner.spec.hf_config import describe
from planner.spec.hf_families import FAMILIES, Family, Logits, Stack
from planner.spec.hf_text import pair_of
from planner.spec.lengths import documents_between
from planner.spec.load import load
from planner.spec.resolve import DEFAULT_SEQUENCE, Heads
from planner.spec.schema import ITEM_BYTES, Attention, Loss, Sequence, Spec, Topology
from planner.verify import verify_layer_type, verify_moves

__all__ = [
    "ALL_ROWS",
    "DEFAULT_SEQUENCE",
    "FAMILIES",
    "FORMAT",
    "ITEM_BYTES",
    "LARGE_BLOCK",
    "NOWHERE",
    "PADDING",
    "VERSION",
    "Attend",
    "Attention",
    "Compiled",
    "Expand",
    "Family",
    "FeatureRouting",
    "Features",
    "Floats",
    "Fold",
    "Hardware",
    "Heads",
    "Ints",
    "Job",
    "Keys",
    "LayerStats",
    "Logits",
    "Loss",
    "Merge",
    "Messages",
    "Packer",
    "Pass",
    "Pieces",
    "RangeTable",
    "Row",
    "Sequence",
    "Shape",
    "ShardSpec",
    "Spec",
    "SpecError",
    "Stack",
    "Step",
    "Topology",
    "Transfer",
    "Value",
    "Work",
    "actions",
    "all_to_all_step",
    "as_run",
    "compiled_of",
    "config_sizes",
    "describe",
    "differences",
    "document_costs",
    "documents_between",
    "either",
    "expand",
    "fold",
    "gather_step",
    "groups_of",
    "halo_of",
    "home_layout",
    "imbalance",
    "interleaved_layout",
    "ints",
    "load",
    "moved_tokens",
    "next_setting",
    "on_device",
    "owner_of",
    "pair_flops",
    "pair_of",
    "pieces_of",
    "priced",
    "printable",
    "states_of",
    "stored_bits",
    "suggest",
    "tree_of",
    "unfold_step",
    "values",
    "verify_layer_type",
    "verify_moves",
    "window_of",
    "write_whole",
]
