"""Fits Poisson and negative binomial regressions of doctor visits, beside statsmodels' own fits.

The data is the RAND Health Insurance Experiment's, as statsmodels ships it. Needs statsmodels.
"""

from collections.abc import Callable

import statsmodels.api as sm
import torch
from torch import Tensor

import gpuloss
from gpuloss import functional as F

Fits = dict[str, tuple[Tensor, Tensor]]


def minimise(loss_of: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, float]:
    parameters = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [parameters],
        max_iter=1000,
        tolerance_grad=1e-10,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(parameters)
        loss.backward()
        return loss

    optimizer.step(closure)
    return parameters.detach().cpu(), closure().item()


def fit_both(device: str) -> tuple[list[str], Fits]:
    """For each model, gpuloss's and statsmodels' coefficients, any alpha, and the mean NLL."""
    data = sm.datasets.randhie.load_pandas()
    design = sm.add_constant(data.exog)
    features = torch.tensor(design.to_numpy(), device=device)
    visits = torch.tensor(data.endog.to_numpy(), device=device)
    zeros = features.new_zeros(features.shape[1] + 1)

    poisson = minimise(lambda w: F.poisson_nll_loss(features @ w, visits, exact=True), zeros[1:])
    binomial = minimise(
        lambda w: F.negative_binomial_nll_loss(features @ w[:-1], visits, w[-1]), zeros
    )
    binomial[0][-1] = (-binomial[0][-1]).exp()  # statsmodels reports alpha = 1 / theta

    fits = {}
    for model, (weights, loss) in {sm.Poisson: poisson, sm.NegativeBinomial: binomial}.items():
        theirs = model(data.endog, design).fit(method="newton", disp=False)
        fits[model.__name__] = (
            torch.cat([weights, weights.new_tensor([loss])]),
            weights.new_tensor([*theirs.params, -theirs.llf / len(visits)]),
        )
    return list(design.columns), fits


def main() -> None:
    with gpuloss.backend("native"):  # the C core on the CPU too
        names, fits = fit_both("cuda" if torch.cuda.is_available() else "cpu")
    for model, (ours, theirs) in fits.items():
        print(f"\n{model:18}{'gpuloss':>12}{'statsmodels':>13}")
        labels = [*[*names, "alpha"][: len(ours) - 1], "mean NLL"]
        for label, a, b in zip(labels, ours, theirs, strict=True):
            print(f"{label:18}{a:12.6f}{b:13.6f}")


if __name__ == "__main__":
    main()
