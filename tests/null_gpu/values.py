"""Gives values to the null GPU's work outside the model's forward pass.

Each operation first takes its real CUDA path, which checks it and allocates its
outputs. The CPU then computes it at the same addresses.
"""

import contextlib
import functools
import math
from types import MethodType, SimpleNamespace

import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map
from triton.runtime.jit import JITFunction
from vllm import forward_context
from vllm.ir.op import IrOp

from tests.null_gpu.driver import enqueue, on_cpu
from vllm_overlay.host.memory import tensors_in
from vllm_overlay.host.meter import aten, is_view
from vllm_overlay.host.programs import Launch, interpret_language

MAX_ELEMENTS, MAX_PROGRAMS = 1 << 22, 700  # Larger work is skipped.
SKIPPED_KERNELS = "vllm.v1.sample.ops.topk_topp"  # They wait at grid-wide barriers.
_state = SimpleNamespace(forwards=0)


class _Values(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(composite):
            with self:
                return op._op_dk(composite, *args, **kwargs)
        if _is_indexing_by_mask(op, args):  # CUDA's path would read a garbage count.
            cpu_args, cpu_kwargs = tree_map(on_cpu, (args, kwargs))
            return tree_map(torch.Tensor.cuda, op(*cpu_args, **cpu_kwargs))
        result = op(*args, **kwargs)
        if op.namespace == "vllm_ir":  # such as the norm before an MTP layer's LM head
            with self:
                native = IrOp.registry[op.overloadpacket.__name__].impls["native"]
                return native.impl_fn(*args, **kwargs)
        if op.namespace != "aten" or is_view(op):
            return result
        outputs = tensors_in(result)
        if not any(t.is_cuda and not is_fake(t) for t in tensors_in((args, result))):
            return result
        if not outputs or sum(t.numel() for t in outputs) > MAX_ELEMENTS:
            return result
        targets = list(map(on_cpu, outputs))
        if "empty" in op.__name__:  # So that what skipped work leaves is a valid index.
            enqueue(targets[0].zero_)
            return result
        cpu_args, cpu_kwargs = tree_map(on_cpu, (args, kwargs))
        if _is_dynamic(op):
            return tree_map(torch.Tensor.cuda, op(*cpu_args, **cpu_kwargs))
        enqueue(functools.partial(_compute, op, cpu_args, cpu_kwargs, targets))
        return result


def _is_dynamic(op):
    """A capture must see the real operation, which may be one that it forbids."""
    return (
        torch.Tag.dynamic_output_shape in op.tags
        and not torch.cuda.is_current_stream_capturing()
    )


def _is_indexing_by_mask(op, args):
    if op is not aten.index.Tensor or not args[0].is_cuda or is_fake(args[0]):
        return False
    return _is_dynamic(op) and any(t.dtype == torch.bool for t in tensors_in(args[1]))


def _compute(op, args, kwargs, targets):
    if op.overloadpacket is aten.mm:  # In float32, the rows do not affect each other.
        targets[0].copy_(args[0].nan_to_num().clamp(-9, 9).float() @ args[1].float())
        return
    values = op(*args, **kwargs)
    if not op._schema.is_mutable:
        for target, value in zip(targets, tensors_in(values)):
            target.copy_(value)


@functools.cache
def _interpreters_language():
    """What the interpreter replaces: found once, since the search takes long."""
    scope = interpret_language()
    scope.set_attr(
        JITFunction,
        "__get__",
        lambda self, owner, _: self if owner is None else MethodType(self, owner),
    )
    for name in "gdc_wait", "gdc_launch_dependents":
        scope.set_attr(tl.extra.cuda, name, lambda: None)
    changes = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    originals = list(scope._changes)
    scope.restore()
    return scope, changes, originals


def _interpret(launch):
    scope, changes, originals = _interpreters_language()
    for owner, name, value in changes:
        setattr(owner, name, value)
    scope._changes = list(originals)
    try:
        launch.run()
    finally:
        scope.restore()


def _with_values(real):
    def run(self, *args, grid, warmup, **kwargs):
        compiled = real(self, *args, grid=grid, warmup=warmup, **kwargs)
        if not (warmup or _state.forwards or SKIPPED_KERNELS in self.fn.__module__):
            launch = Launch(self.fn, args, kwargs, grid)
            if math.prod(launch.grid) <= MAX_PROGRAMS:
                enqueue(functools.partial(_interpret, launch))
        return compiled

    return run


def _without_values(enter):
    @contextlib.contextmanager
    def context(*args):
        _state.forwards += 1
        try:
            with _disable_current_modes(), enter(*args):
                yield
        finally:
            _state.forwards -= 1

    return context


def install():
    JITFunction.run = _with_values(JITFunction.run)
    forward_context.override_forward_context = _without_values(
        forward_context.override_forward_context
    )
    _Values().__enter__()
