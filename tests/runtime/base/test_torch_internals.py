"""Each private name of torch that the wrapper uses still does its job. A failure here names what an upgrade broke."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import flex_attention as flex

from runtime.base import process_groups
from runtime.base import torch_internals as internals


def test_autograd_says_which_node_runs_and_calls_back_at_the_end():
    x, seen, first = torch.ones(2, requires_grad=True), [], internals.next_node_number()
    y = x.sin()
    y.grad_fn.register_hook(lambda *_: seen.append((internals.in_backward(), internals.running_node_number() - first)))
    x.register_post_accumulate_grad_hook(lambda _: seen.append(internals.accumulating_leaf() is x))
    x.register_hook(lambda _: internals.after_backward(lambda: seen.append("end")))
    y.sum().backward()
    assert seen == [(True, 0), True, "end"]
    assert not internals.in_backward()
    assert [*map(len, internals.gradient_hooks(x))] == [1, 1]


def test_saved_tensor_hooks_and_writes_can_be_seen():
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert internals.saved_tensor_hooks() == (abs, repr)
    assert internals.saved_tensor_hooks() is None
    assert internals.write_count(torch.ones(1).add_(1)) == 1


class Hollow(torch.Tensor):
    __torch_function__ = internals.no_torch_function()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented


def test_a_wrapper_tensor_has_strides_and_gives_no_null_pointer():
    x = internals.wrapper_tensor(Hollow, [2, 3], [1, 2], 0, torch.float32, torch.device("cpu"))
    assert (x.shape, x.stride()) == ((2, 3), (1, 2))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(x)


def test_an_ops_schema_names_what_it_writes():
    schema = internals.op_schema(torch.ops.aten.add_.Tensor)
    assert schema == ("aten", "add_", "Tensor", ("self", "other", "alpha"), ("self",), False)
    assert internals.op_schema(torch.ops.aten.linear.default).composite


def test_a_modules_call_can_be_taken_over_around_its_hooks_and_a_copy_does_not_inherit_that():
    module = nn.Sequential(nn.Identity())
    module.register_forward_hook(lambda _, args, out: out + 1)
    module.register_full_backward_hook(lambda *_: None)
    assert [*map(len, (*internals.forward_hooks(module), *internals.backward_hooks(module)))] == [0, 1, 0, 1]
    with internals.with_forward_hooks(module, [{}, {}]):
        assert module(torch.ones(())) == 1
    assert list(internals.children_of(module)) == ["0"]
    vars(module)[internals.CALL_OVERRIDE] = lambda x: 10 * internals.call_with_hooks(module)(x)
    assert (module(torch.ones(())), copy.deepcopy(module)(torch.ones(()))) == (20, 2)


def test_the_compiler_can_be_suspended_found_and_resumed():
    graphs, x = [], torch.ones(2)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    wrapped, in_place = torch.compile(inner := nn.ReLU(), backend=backend), nn.ReLU()
    in_place.compile(backend=backend)
    assert internals.is_compiled_wrapper(wrapped)
    assert internals.uncompiled(wrapped) is inner
    with internals.compiler_stance():
        torch.compile(lambda y: y.tan(), backend=backend)(x)
    assert not graphs
    suspended = internals.not_traced(internals.suspended_compiler)
    compilers = [internals.compiler_of(wrapped), internals.compiler_of(vars(in_place)[internals.CALL_OVERRIDE])]
    compilers.append(torch.compile(lambda: suspended(), backend=backend)())
    for compiler, function in zip(compilers, (lambda y: y.sin(), lambda y: y.cos(), lambda y: y.exp()), strict=True):
        internals.call_under(compiler, function, (x,), {})
    assert len(graphs) == 3


def test_a_block_mask_can_be_read():
    mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device="cpu")
    mask_mod, blocks, size = internals.flex_mask_parts(mask.as_tuple())
    assert (mask_mod, blocks.tolist(), size) == (mask.mask_mod, [[[[True, False], [True, True]]]], (128, 128))
    assert internals.is_flex_attention(torch.ops.higher_order.flex_attention)
    assert not internals.is_identity_score_mod(abs)


def counted_in_the_store():
    process_groups.store().add("test_torch_internals", 1)
    dist.barrier()
    return process_groups.store().add("test_torch_internals", 0)


def test_the_ranks_share_a_store(ranks):
    assert ranks(2).run(counted_in_the_store) == [2, 2]


def test_tensors_are_copied_together_and_marked_static():
    targets = [torch.zeros(2), torch.zeros(3)]
    internals.copy_each(targets, [torch.ones(2), torch.ones(3)])
    assert torch.cat(targets).tolist() == [1] * 5
    internals.mark_static(targets[0])
    assert targets[0]._dynamo_static_indices == {0}
