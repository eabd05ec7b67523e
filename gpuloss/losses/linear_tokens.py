"""Linear heads in post-training: a language model's log-probabilities and distillation, without its
logits."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuloss._distributed import sharded_tokens, shards
from gpuloss._runtime import checks
from gpuloss._runtime.heads import dispatch
from gpuloss._runtime.heads.call import Head, transformed
from gpuloss._runtime.keywords import Keywords, Unpack
from gpuloss._runtime.loss import NONE, Loss
from gpuloss._runtime.public import public
from gpuloss.losses.classes import ignoring
from gpuloss.losses.divergences import BETA, EPS, formula, needs_float64
from gpuloss.losses.tokens import (
    TOKEN_STATS,
    TokenStats,
    checked_target,
    result_dtypes,
    statistics_of,
    unstacked,
)

__all__ = ["linear_distillation_loss", "linear_log_probs", "linear_token_stats"]

_HOPELESS = -50.0  # a log-probability


def _statistics(
    loss: Loss,
    parameters: tuple[float, ...],
    head: Head,
    target: Tensor,
    keywords: Keywords,
    skip_ignored: bool,
    shard: shards.Vocabulary | None,
    ids: Tensor | None = None,
    prepares: bool = True,
) -> list[Tensor]:
    """The stacked statistics with the logits of `ids` after them, and the log-probabilities."""
    terms = head.input.shape[:-1]
    call = dispatch.make_call(loss, [head], [target], parameters, NONE, keywords)
    if ids is not None:
        call.tensors.append(dispatch.as_rows(ids, terms))
    if shard is None:
        evaluate = functools.partial(dispatch.evaluate_with_first, prepares=prepares)
        return dispatch.run(call, terms, skip_ignored, evaluate)
    return dispatch.run(call, terms, skip_ignored, functools.partial(sharded_tokens.of_head, shard))


def _logits_of_ids(outputs: Tensor, parameters: tuple[float, ...]) -> Tensor:
    """As the softmax sees them. `outputs` has the statistics and the logits in its last axis."""
    return transformed(outputs[..., len(TokenStats._fields) :], *(*parameters, 0.0)[1:3])


def stats_and_logits(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    ids: Tensor | None,
    *,
    linear_bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    logit_scale: float,
    ignore_index: int = -100,
    skip_ignored: bool = False,
    mask: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    shard: shards.Vocabulary | None = None,
    prepares: bool = True,
) -> tuple[TokenStats, Tensor | None]:
    """`linear_token_stats`, and the logits of any `ids`, which is [..., K] and int64."""
    head = dispatch.checked_head(dispatch.NAMES, input, linear_weight, linear_bias)
    checks.tensors(TOKEN_STATS, input, target)
    classes = linear_weight.shape[0]
    target, ignored = checked_target((*input.shape[:-1], classes), target, ignore_index)
    loss, parameters = statistics_of(ignored, temperature, logit_scale, softcap)
    dtype, stacked_dtype = result_dtypes(head.dtype(None), classes, out_dtype)
    keywords: Keywords = {"mask": mask, "out_dtype": stacked_dtype}
    stacked, log_prob = _statistics(
        loss, parameters, head, target, keywords, skip_ignored, shard, ids, prepares
    )
    logits = None
    if ids is not None:
        logits = _logits_of_ids(stacked.movedim(0, -1), parameters).to(dtype)
        stacked = stacked[: len(TokenStats._fields)]
    return TokenStats(log_prob.to(dtype), *unstacked(stacked, dtype)[1:]), logits


@public
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    skip_ignored: bool = False,
    mask: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    expect_entropy_grad: bool = False,
) -> TokenStats:
    """`token_stats` of linear(input, linear_weight, linear_bias), without holding those logits.

    Forward prepares the gradient of `log_prob` alone. If `entropy` or `logsumexp` will get one too,
    `expect_entropy_grad` spares that work and its memory. The results are the same either way.

    See `linear_cross_entropy` for the shapes, `skip_ignored` and `vocab_group`.
    """
    return stats_and_logits(
        input,
        linear_weight,
        target,
        None,
        linear_bias=linear_bias,
        temperature=temperature,
        softcap=softcap,
        logit_scale=logit_scale,
        ignore_index=ignore_index,
        skip_ignored=skip_ignored,
        mask=mask,
        out_dtype=out_dtype,
        shard=shards.vocabulary(vocab_group, vocab_start),
        prepares=not expect_entropy_grad,
    )[0]


def _of_each_id(
    outputs: Tensor, place: Tensor, is_class: Tensor, parameters: tuple[float, ...]
) -> Tensor:
    """From a token's statistics and its ids' logits, of which the class's is at `place`."""
    log_prob, logsumexp = outputs[..., :1], outputs[..., 2:3]
    logits = _logits_of_ids(outputs, parameters)
    leads = logits - pad(logits, (0, 1)).gather(-1, place)
    # logsumexp has only the digits of a large logit, and a hopeless class has no more.
    others = torch.where(log_prob > _HOPELESS, log_prob + leads, logits - logsumexp)
    return torch.where(is_class, log_prob, others)


@public
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    skip_ignored: bool = False,
    mask: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The log-probabilities of `ids`, which is [...] or [..., K] for an `input` of [..., H].

    The result has the shape of `ids`. A token may name a class several times. An id that is
    `ignore_index` gives 0, and so do those of a token that `mask`, which is [...], drops. The rest
    is as in `linear_token_stats`.
    """
    head = dispatch.checked_head(dispatch.NAMES, input, linear_weight, linear_bias)
    checks.require_tensor("ids", ids)
    terms, classes = input.shape[:-1], linear_weight.shape[0]
    if ids.dim() > input.dim() or not checks.same_shape(ids.shape[: len(terms)], terms):
        raise ValueError(
            f"ids must have shape {list(terms)}, with one more axis at most, for input "
            f"{list(input.shape)}, but has shape {list(ids.shape)}"
        )
    if ids.dtype not in (torch.int64, torch.uint8):
        raise TypeError(f"ids must be int64 or uint8, not {ids.dtype}")
    checks.same_device("ids", ids, "the rest", input)
    ids, ignored = ignoring(ids, checks.integer("ignore_index", ignore_index))
    loss, parameters = statistics_of(ignored, temperature, logit_scale, softcap)
    dtype, stacked_dtype = result_dtypes(head.dtype(None), classes, out_dtype)
    keywords: Keywords = {"mask": mask, "out_dtype": stacked_dtype}
    rest = (keywords, skip_ignored, shards.vocabulary(vocab_group, vocab_start))
    if ids.dim() == len(terms) or ids.shape[-1] == 1:
        target = checked_target((*terms, classes), ids.reshape(terms), int(ignored))[0]
        return _statistics(loss, parameters, head, target, *rest)[1].reshape(ids.shape).to(dtype)
    # A token's first id that counts serves as its class. Without one, the token is dropped.
    ids = ids.long()
    named = ids != int(ignored)
    place = (named.cumsum(-1) == 0).sum(-1, keepdim=True)
    first = pad(ids, (0, 1), value=int(ignored)).gather(-1, place).squeeze(-1)
    target = checked_target((*terms, classes), first, int(ignored))[0]
    stacked = _statistics(loss, parameters, head, target, *rest, torch.where(named, ids, 0))
    log_probs = _of_each_id(stacked[0].movedim(0, -1), place, ids == first[..., None], parameters)
    return torch.where(named, log_probs, 0.0).to(dtype)


def _transform(side: str, scale: float, softcap: float | None) -> tuple[float, ...]:
    cap = 0.0 if softcap is None else checks.positive(f"{side}_softcap", softcap)
    return checks.positive(f"{side}_logit_scale", scale), cap


@public
def linear_distillation_loss(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    kind: str = "kl",
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = BETA,
    eps: float = EPS,
    reduction: str = "mean",
    skip_ignored: bool = False,
    student_softcap: float | None = None,
    student_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`distillation_loss` of two linear layers' logits, without holding either's.

    The inputs are [..., H] and the weights [C, H], where student and teacher may differ in H.
    Each side's logits are multiplied by its scale and capped before `temperature` divides them. See
    `linear_cross_entropy` for `skip_ignored`.
    """
    code = checks.reduction(reduction)
    loss, own, swapped = formula(kind, beta, eps)
    student = dispatch.checked_head(
        ("student_input", "student_weight", "student_bias"),
        student_input,
        student_weight,
        student_bias,
    )
    teacher = dispatch.checked_head(
        ("teacher_input", "teacher_weight", "teacher_bias"),
        teacher_input,
        teacher_weight,
        teacher_bias,
    )
    terms = student_input.shape[:-1]
    shapes = [[*head.input.shape[:-1], head.weight.shape[0]] for head in (student, teacher)]
    if not checks.same_shape(shapes[0], shapes[1]):
        raise RuntimeError(
            f"student and teacher must have the same tokens and classes, but their logits would "
            f"have shapes {shapes[0]} and {shapes[1]}"
        )
    checks.same_device("teacher_input", teacher_input, "student_input", student_input)
    parameters = (1 / checks.positive("temperature", temperature), *own)
    heads = [student, teacher] if swapped else [teacher, student]
    of_student = _transform("student", student_logit_scale, student_softcap)
    of_teacher = _transform("teacher", teacher_logit_scale, teacher_softcap)
    parameters += of_student + of_teacher if swapped else of_teacher + of_student
    call = dispatch.make_call(loss, heads, [], parameters, code, keywords)
    dtype = torch.float64 if needs_float64(kind, own) else call.dtype
    evaluate = functools.partial(dispatch.evaluate, expect_grad=keywords.get("expect_grad"))
    return dispatch.run(call._replace(dtype=dtype), terms, skip_ignored, evaluate)[0].to(call.dtype)
