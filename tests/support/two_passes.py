"""Runs losses as a C program's gpuloss_forward and gpuloss_backward do. Autograd's own rule would
leave many of those kernels unused."""

import torch

OPS = torch.ops.gpuloss


class _ReadsInputsAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, rest, *inputs):
        ctx.wanted = sum(x.requires_grad << index for index, x in enumerate(inputs))
        ctx.call = (name, inputs, *rest)
        loss, *saved = OPS.loss_forward(*ctx.call, ctx.wanted)
        ctx.kept = saved[0] if saved else None
        return loss

    @staticmethod
    def backward(ctx, upstream):
        found = iter(OPS.loss_backward(*ctx.call, upstream, ctx.kept, ctx.wanted))
        return None, None, *(next(found) if x.requires_grad else None for x in ctx.call[1])


class TwoPasses(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        if function is not OPS.loss:
            return function(*arguments, **(keywords or {}))
        name, inputs, *rest = arguments
        return _ReadsInputsAgain.apply(name, rest, *inputs)


def in_two_passes(function):
    def call(*arguments, **keywords):
        with TwoPasses():
            return function(*arguments, **keywords)

    return call
