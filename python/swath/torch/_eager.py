"""The short way to the library. A registered operator costs more host time than a small kernel takes."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from swath._native import torch_backward, torch_forward
from swath.torch import _forms, _ops
from swath.torch._forms import PLAIN


def watched() -> bool:
    """Whether something records or transforms operators, and so has to see ours."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def backward(*arguments: Any) -> Any:
    """Takes the arguments of `_ops.backward`, and gives the gradients of q, k, v, bias and sinks."""
    direct = arguments[4] is not None and not is_grad_enabled() and not watched()
    return (direct and torch_backward(*arguments, False, PLAIN)) or _ops.backward(*arguments)  # type: ignore[call-arg]


class Attention(torch.autograd.Function):
    """Records results that were computed already: the kernel starts early, and hides the time that this takes."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *differentiable: Tensor | None) -> Any:
        ctx.to_save, ctx.settings, with_lse = call  # to_save is what save_for_backward sets
        if not with_lse:
            return call[0][0]
        ctx.set_materialize_grads(False)
        return call[0][:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        saved, (options, form, with_d_bias, with_d_sinks) = ctx.saved_tensors, ctx.settings
        inputs, out, lse = saved[2:], saved[0], saved[1]
        if d_out is not None and not is_grad_enabled() and not watched():
            gradients = torch_backward(
                inputs, options, out, lse, d_out, d_lse, None, with_d_bias, with_d_sinks, False, form
            )
            if gradients is not None:
                return None, *gradients  # autograd allows a tail of None
        inputs = _forms.plain_inputs(form, inputs)
        out, d_out = (_forms.plain_out(form, each, inputs[2]) for each in (out, d_out))
        gradients = _ops.backward(inputs, options, out, lse, d_out, d_lse, None, with_d_bias, with_d_sinks)
        return None, *_forms.formed_gradients(form, gradients)


# Function.apply adds only what torch.func needs, and that never comes this way.
_record = super(torch.autograd.Function, Attention).apply
# Likewise the node's own apply only looks for this function.
Attention._backward_cls.apply = Attention.backward  # type: ignore[attr-defined]


def forward(
    inputs: tuple[Any, ...], options: tuple[Any, ...], with_lse: bool, with_max_logit: bool, form: int = PLAIN
) -> Any:
    """Gives (out, lse, max_logit), of which those not asked for may be anything."""
    results = None
    if not watched():
        q, k, v, bias, sinks = inputs[:5]
        try:
            with_d_bias = bias is not None and bias.requires_grad
            with_d_sinks = sinks is not None and sinks.requires_grad
            trained = q.requires_grad or k.requires_grad or v.requires_grad or with_d_bias or with_d_sinks
        except AttributeError:  # the library names what is not a tensor
            trained = False
        trained = trained and is_grad_enabled()
        results = torch_forward(inputs, options, with_max_logit, False, form, trained or with_lse)
    if results is None:
        out, lse, max_logit = _ops.forward(_forms.plain_inputs(form, inputs), options, with_max_logit)
        return _forms.formed_out(form, out), lse, max_logit
    out, lse, max_logit, given = results
    if not trained:
        return out, lse, max_logit
    call = (out, lse, *inputs[:given]), (options, form, with_d_bias, with_d_sinks), with_lse
    # Autograd takes time even for a None.
    recorded = _record(call, q, k, v, bias, sinks) if with_d_bias or with_d_sinks else _record(call, q, k, v)
    return (*recorded, max_logit) if with_lse else (recorded, lse, max_logit)
