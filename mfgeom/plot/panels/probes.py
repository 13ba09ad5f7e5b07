"""Figures of how good and how sturdy the probes are."""

from collections.abc import Mapping

import xarray as xr
from matplotlib.axes import Axes

from mfgeom.plot.curves import Series, banded, lines, side_by_side
from mfgeom.plot.matrices import fragility_map
from mfgeom.plot.style import Role


def curves(values: xr.DataArray, label: str, reference: float, ax: Axes) -> None:
    """One line by layer for each concept or estimator, over a dotted reference."""
    lines(values, label=label, reference=reference, ax=ax)


def stability(result: xr.Dataset, left: Axes, right: Axes) -> None:
    """`stability` and `split_half`, by concept."""
    lines(result["stability"], label="Cosine, resample with full fit", key=None, ax=left)
    lines(result["split_half"], label="Cosine, half with other half", ax=right).sharey(left)
    left.set_ylim(min(0, float(result["split_half"].min())), 1)


def transfer(scores: xr.Dataset, labels: Mapping[str, str], *panels: Axes) -> None:
    """The measures that `labels` names, by layer and by what they are scored `on`."""
    roles: list[Role] = ["ceiling" if name == "same register" else "observed" for name in scores["on"].to_numpy()]
    for ax, (name, label) in zip(panels, labels.items(), strict=True):
        lines(scores[name], label=label, key="right" if ax is panels[-1] else None, roles=roles, ax=ax)
        ax.set_ylim(min(0.5 if name == "auc" else 0, float(scores[name].min())), 1.02)


def taxonomy(titled: Mapping[str, xr.Dataset], *panels: Axes) -> None:
    """Results of `taxonomy`, by title. Any label but the concept is a control."""
    for ax, (title, result) in zip(panels, titled.items(), strict=True):
        ami = result["ami"]
        series = {
            f"{algorithm}, {against}": Series(
                "observed" if against == "concept" else "control", ami.sel(algorithm=algorithm, against=against)
            )
            for against in ami["against"].to_numpy()
            for algorithm in ami["algorithm"].to_numpy()
        }
        banded(series, label="AMI", reference=0, key="right" if ax is panels[-1] else None, ax=ax)
        ax.set(title=title, ylim=(-0.05, 1))


def pooled_fragility(sigma: xr.DataArray, left: Axes, right: Axes) -> None:
    """Critical sigmas by layer and concept, at each `scale`."""
    lines(sigma.sel(scale="raw"), label="Critical sigma (raw)", key=None, log=True, ax=left)
    lines(sigma.sel(scale="rms"), label="Critical sigma (RMS units)", log=True, ax=right)


def in_pass_fragility(result: xr.Dataset, upper: Axes, lower: Axes) -> None:
    """The result of `in_pass_fragility`: its map, and the damage to the output."""
    fragility_map(result, upper)
    kl = side_by_side({f"layer {layer}": result["kl"].sel(injection=layer) for layer in result["injection"].to_numpy()})
    lines(kl, "sigma", label="KL at the output (nats)", ax=lower).set(xscale="log", xlabel="Sigma (RMS units)")
