"""The losses that follow pytorch-metric-learning in every case, against that library's own."""

import itertools

import pytest
import torch
from compare import error, value_and_gradients
from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuloss
from gpuloss.integrations import _metric_learning
from gpuloss.integrations import pytorch_metric_learning as swaps
from gpuloss.integrations._metric_learning import VERSION_2, Rows, as_all_pairs

CLASSES, WIDTH = 9, 5
ON_PAIRS = ["NTXentLoss", "SupConLoss", "MultiSimilarityLoss"]
on_pairs = pytest.mark.parametrize("name", ON_PAIRS)
only_in_version_2 = pytest.mark.skipif(not VERSION_2, reason="only in version 2")
from_version_3 = pytest.mark.skipif(VERSION_2, reason="from version 3 on")

OPTIONS = {
    "default": dict,
    "mean": lambda: {"reducer": reducers.MeanReducer()},
    "sum": lambda: {"reducer": reducers.SumReducer()},
    "by_class": lambda: {"reducer": reducers.ClassWeightedReducer(torch.arange(1.0, CLASSES + 1))},
    "per_anchor": lambda: {"reducer": reducers.PerAnchorReducer()},
    "by_name": lambda: {"reducer": reducers.MultipleReducers({"loss": reducers.SumReducer()})},
    "regularized": lambda: {"embedding_regularizer": regularizers.LpRegularizer()},
    "unit_rows": lambda: {"distance": distances.DotProductSimilarity(normalize_embeddings=True)},
    "threshold": lambda: {"reducer": reducers.ThresholdReducer(low=1.3)},
    "non_zero": lambda: {"reducer": reducers.AvgNonZeroReducer()},
}


def drawn(count, device):
    """Most classes have several rows, and the last has one."""
    labels = torch.randint(CLASSES - 5, (count,))
    labels[-1:] = CLASSES - 1
    return torch.randn(count, WIDTH, dtype=torch.float64).to(device), labels.to(device)


def agree(build, use, inputs, fused=True, tolerance=1e-7):
    """`build` makes a module from the library's losses or from ours, and `use` calls it."""

    def results(source):
        torch.manual_seed(0)
        module = build(source).to(inputs[0].device, inputs[0].dtype)
        trained = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        value = use(module, *trained)
        wanted = [x for x in (*trained, *module.parameters()) if x.requires_grad]
        return value, *torch.autograd.grad(value * 1.5, wanted, materialize_grads=True)

    want = results(losses)
    if not fused:
        with pytest.raises(gpuloss.UnsupportedError):
            results(swaps)
    for mode in ("native", "auto") if fused else ("auto",):
        with gpuloss.backend(mode):
            torch.testing.assert_close(results(swaps), want, rtol=tolerance, atol=tolerance)


def called(loss, *inputs):
    return loss(*inputs)


def with_gallery(loss, x, labels, *gallery):
    return loss(x, labels, None, *gallery)


def maker(name, *arguments, options="default", **keywords):
    return lambda source: getattr(source, name)(*arguments, **OPTIONS[options](), **keywords)


def is_fused(name, options):
    return name != "NTXentLoss" or options not in ("threshold", "non_zero")


@on_pairs
@pytest.mark.parametrize("options", OPTIONS)
def test_options(name, options, device):
    build, batch = maker(name, options=options), drawn(24, device)
    agree(build, called, batch, is_fused(name, options))
    agree(build, with_gallery, [*batch, *drawn(17, device)], is_fused(name, options))


@on_pairs
@pytest.mark.parametrize("options", ["default", "mean", "sum", "by_class"])
def test_few_pairs_or_one_kind(name, options, device):
    def rows(labels):
        return drawn(len(labels), device)[0], torch.tensor(labels, device=device).long()

    build = maker(name, options=options)
    for labels in ([], [0], [0, 0], [0, 1], [0, 0, 0], [0, 0, 1], [0, 1, 2], [2] * 7):
        agree(build, called, rows(labels))
    galleries = ([], [0], [0, 0], [0, 1], [0, 0, 0], [2, 2])
    for labels, others in itertools.product(([0], [0, 1], [0, 0, 0, 1]), galleries):
        agree(build, with_gallery, [*rows(labels), *rows(others)])


@on_pairs
def test_the_gallery_has_the_very_labels_of_the_batch(name, device):
    (x, labels), other = drawn(12, device), drawn(12, device)[0]
    for same in (labels, labels.cpu()) if VERSION_2 else (labels,):
        agree(maker(name), lambda loss, x, y, z: loss(x, y, None, z, y), [x, same, other])
        agree(maker(name), lambda loss, x, y: loss(x, y, None, x, y), [x, same])


def test_supcon_leaves_out_a_term_that_rounds_to_zero(device):
    x = torch.eye(4, device=device).repeat_interleave(2, 0)
    x[2:4] = x[0] + 0.1 * x[2]  # two classes are close, and two far from all
    x, labels = x + 0.01 * torch.randn_like(x), torch.arange(8, device=device) // 2
    assert losses.SupConLoss(0.03)(x, labels) > 1.9 * gpuloss.SupConLoss(0.03)(x, labels)
    agree(maker("SupConLoss", 0.03), called, [x, labels], tolerance=1e-3)


@on_pairs
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_narrow_rows_give_float32(name, dtype, device):
    x, labels = drawn(24, device)
    x = x.to(dtype)
    got = value_and_gradients(maker(name)(swaps), [x, labels])
    want = value_and_gradients(maker(name)(losses), [x.double(), labels])
    assert got[0].dtype == torch.float32
    assert max(map(error, got, want)) < (1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
def test_a_learned_temperature(name, device):
    def build(source):
        return getattr(source, name)(torch.nn.Parameter(torch.tensor(0.2)))

    x, labels = drawn(12, device)
    agree(build, called, [x, labels])
    agree(build, called, [x, labels * 0])


@on_pairs
@pytest.mark.parametrize("enqueues_all", [True, False])
@pytest.mark.parametrize("size", [1, 7, 16])
def test_cross_batch_memory(name, enqueues_all, size, device):
    """The memory fills, wraps around, and is overwritten before backward."""

    def steps(memory, x, labels):
        mask = None if enqueues_all else torch.arange(size, device=device) % 3 == 0
        batches = zip(x.split(size), labels.split(size), strict=True)
        return sum(memory(*batch, enqueue_mask=mask) for batch in batches)

    def build(source):
        return losses.CrossBatchMemory(getattr(source, name)(), WIDTH, 16)

    agree(build, steps, drawn(6 * size, device))


@on_pairs
@pytest.mark.parametrize("symmetric", [True, False])
def test_self_supervised(name, symmetric, device):
    views = [drawn(9, device)[0] for _ in range(2)]
    agree(lambda source: losses.SelfSupervisedLoss(maker(name)(source), symmetric), called, views)


def test_multiple_losses(device):
    def build(source):
        return losses.MultipleLosses({name: maker(name)(source) for name in ON_PAIRS})

    agree(build, called, drawn(20, device))


@on_pairs
def test_the_rest_runs_the_librarys_code(name, device):
    batch = drawn(20, device)
    for distance in (distances.LpDistance(), distances.DotProductSimilarity(power=3)):
        agree(maker(name, distance=distance), called, batch, fused=False)
    for miner in (miners.PairMarginMiner(), miners.BatchHardMiner()):
        mined = miner(*batch)
        agree(maker(name), lambda loss, x, y, z=mined: loss(x, y, z), batch, fused=False)
        agree(maker(name), lambda loss, x, z=mined: loss(x, None, z), batch[:1], fused=False)

    def memory(source):
        return losses.CrossBatchMemory(maker(name)(source), WIDTH, 32, miners.PairMarginMiner())

    agree(memory, called, batch, fused=False)


@pytest.mark.parametrize("method", ["compute_loss", "_compute_loss" if VERSION_2 else "pair_loss"])
def test_a_subclass_is_heard(method, device):
    def build(source):
        def doubled(self, *arguments):
            terms = getattr(source.SupConLoss, method)(self, *arguments)
            return {"loss": {**terms["loss"], "losses": 2 * terms["loss"]["losses"]}}

        return type("Doubled", (source.SupConLoss,), {method: doubled})()

    agree(build, called, drawn(12, device), fused=method == "compute_loss")


@pytest.mark.parametrize("place", ["later base", "object"])
def test_a_step_is_heard_wherever_it_is_overridden(place, device):
    def build(source):
        if place == "object":
            loss = source.ArcFaceLoss(CLASSES, WIDTH)
            loss.scale_logits = lambda logits, _: logits
            return loss
        base = type("Base", (losses.ArcFaceLoss,), {"scale_logits": lambda _, logits, __: logits})
        kind = base if source is losses else type("Both", (source.ArcFaceLoss, base), {})
        return kind(CLASSES, WIDTH)

    agree(build, called, drawn(12, device), fused=False)


@from_version_3
@pytest.mark.parametrize("name", ["SupConLoss", "MultiSimilarityLoss"])
def test_anchor_batched_backward(name, device):
    def results(source):
        rows = x.clone().requires_grad_()
        return losses.anchor_batched_backward(getattr(source, name)(), rows, labels, 7), rows.grad

    x, labels = drawn(20, device)
    torch.testing.assert_close(results(swaps), results(losses))


@on_pairs
def test_unreduced_terms(name, device):
    def terms(source):
        if VERSION_2:
            return getattr(source, name)(reducer=reducers.DoNothingReducer())(*batch)["loss"]
        return getattr(source, name)().loss_terms(*batch)["loss"]

    batch = drawn(20, device)
    with gpuloss.backend("auto" if name == "NTXentLoss" else "native"):
        got, want = terms(swaps), terms(losses)
    for key in ("losses", "indices"):
        torch.testing.assert_close(got[key], want[key])


@only_in_version_2
def test_statistics_are_collected(device):
    batch = drawn(20, device)
    loss = swaps.SupConLoss(reducer=reducers.AvgNonZeroReducer(collect_stats=True))
    loss(*batch)
    assert loss.reducer.num_past_filter == 19
    loss = swaps.SupConLoss(distance=distances.CosineSimilarity(collect_stats=True))
    with gpuloss.backend("auto"):
        loss(*batch)
    assert loss.distance.final_avg_query_norm == pytest.approx(1)


@from_version_3
@pytest.mark.parametrize("name", [*ON_PAIRS, "FastAPLoss"])
def test_a_given_matrix(name, device):
    agree(maker(name), lambda loss, x, y: loss(x, y, mat=x @ x.T), drawn(12, device), fused=False)


def all_pairs(labels, others, own):
    same = labels[:, None] == others
    kept = torch.ones_like(same).scatter(1, own[:, None], False)
    return [*torch.where(same & kept), *torch.where(~same & kept)]


@pytest.mark.parametrize("at_once", [3, 2**21])
def test_only_the_wrappers_pairs_are_taken_for_them(at_once, device, monkeypatch):
    monkeypatch.setattr(_metric_learning, "_PAIRS_AT_ONCE", at_once)
    labels, others = (torch.tensor(x, device=device) for x in ([0, 1, 0], [0, 1, 0, 1, 0]))
    columns = torch.arange(5.0, device=device)[:, None]
    rows = Rows(columns[:3], labels, (columns, others))

    def without(*own):
        return all_pairs(labels, others, torch.tensor(own, device=device))

    listed = without(4, 1, 0)
    found = as_all_pairs(rows, listed)
    assert found.own
    assert found.gallery[0][:, 0].tolist() == [4, 1, 0, 2, 3]
    assert as_all_pairs(rows, without(4, 1, 4)) is None  # two anchors lack one column
    assert as_all_pairs(rows, without(4, 2, 0)) is None  # one lacks a negative
    assert as_all_pairs(rows, [*listed[2:], *listed[:2]]) is None

    # Of all the tuples that differ in one entry, none is accepted for other pairs than its own.
    for part, indices in enumerate(listed):
        for place, value in itertools.product(range(len(indices)), range(-1, 6)):
            changed = [x.clone() for x in listed]
            changed[part][place] = value
            found = as_all_pairs(rows, changed)
            if found is not None:
                own = found.gallery[0][:3, 0].long().tolist()
                assert [x.tolist() for x in without(*own)] == [x.tolist() for x in changed]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


def test_checking_the_pairs_takes_linear_memory(device, monkeypatch):
    monkeypatch.setattr(_metric_learning, "_PAIRS_AT_ONCE", 1000)
    x, labels = drawn(200, device)
    listed = all_pairs(labels[:50], labels, torch.arange(50, device=device))
    with Watch() as watch:
        assert as_all_pairs(Rows(x[:50], labels[:50], (x, labels)), listed).own
    assert watch.largest <= 1001


@pytest.mark.cuda
@on_pairs
def test_a_plain_call_does_not_wait_for_the_gpu(name):
    if name == "SupConLoss" and not VERSION_2:
        pytest.skip("it asks whether there is one class only")
    loss, batch = maker(name)(swaps), drawn(24, "cuda")
    value_and_gradients(loss, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        value_and_gradients(loss, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_compiles_with_dynamic_shapes():
    loss, batch = swaps.NTXentLoss(), drawn(12, "cpu")
    compiled = torch.compile(loss, backend="eager", dynamic=True, fullgraph=True)
    torch.testing.assert_close(compiled(*batch), loss(*batch))


def test_the_settings_of_multi_similarity(device):
    batch = drawn(20, device)
    agree(maker("MultiSimilarityLoss", 3, 20, -0.2), called, batch)
    agree(maker("MultiSimilarityLoss", base=torch.tensor(0.25)), called, batch, fused=False)


with_margins = pytest.mark.parametrize("name", ["ArcFaceLoss", "CosFaceLoss"])


@with_margins
@pytest.mark.parametrize("options", [name for name in OPTIONS if name != "unit_rows"])
def test_margins_with_options_and_miners(name, options, device):
    batch = drawn(24, device)
    mined = miners.BatchHardMiner()(*batch)
    for penalty in ({}, {"weight_regularizer": regularizers.RegularFaceRegularizer()}):
        build = maker(name, CLASSES, WIDTH, options=options, **penalty)
        agree(build, called, batch)
        agree(build, lambda loss, x, y: loss(x, y, mined), batch)


@with_margins
def test_margins_keep_the_librarys_units_and_state(name, device):
    margin = 80 if VERSION_2 and name == "ArcFaceLoss" else 1.4  # many rows are past pi - margin
    build, batch = maker(name, CLASSES, WIDTH, margin=margin, scale=10), drawn(24, device)
    agree(build, called, batch)
    ours, theirs = (build(source).to(device, torch.float64) for source in (swaps, losses))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(*batch), theirs(*batch))
    torch.testing.assert_close(ours.get_logits(batch[0]), theirs.get_logits(batch[0]))
    with pytest.raises(ValueError, match="ref_emb"):
        with_gallery(ours, *batch, *drawn(5, device))
    agree(maker(name, CLASSES, WIDTH, margin=-0.1), called, batch, fused=False)


@only_in_version_2
@with_margins
def test_margins_move_their_weight_and_collect_statistics(name, device):
    batch, loss = drawn(24, device), getattr(swaps, name)(CLASSES, WIDTH)
    loss(*batch).backward()
    assert (loss.W.grad.dtype, loss.W.grad.device) == (batch[0].dtype, batch[0].device)
    agree(maker(name, CLASSES, WIDTH, collect_stats=True), called, batch, fused=False)
