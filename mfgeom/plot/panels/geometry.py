"""Figures of the angles between directions."""

from collections.abc import Mapping
from typing import Any

import xarray as xr
from matplotlib.axes import Axes

from mfgeom.plot.curves import Series, against_null, banded, lines, side_by_side
from mfgeom.plot.dots import dots
from mfgeom.plot.matrices import cosine_matrix
from mfgeom.plot.style import Role
from mfgeom.plot.trees import dendrogram


def mean_cosines(
    probes: xr.Dataset,
    beside: Mapping[str, xr.DataArray],
    corrected: xr.Dataset,
    emotions: xr.Dataset | None,
    left: Axes,
    right: Axes,
) -> None:
    """The `regime` of the probes with any curves `beside` it, and results of `corrected_mean`."""
    against_null(probes, left, key="below", **beside).set_title("Probes")
    curves = _correction(corrected)
    if emotions is not None:
        curves["emotions, corrected"] = Series("control", emotions["estimate"], emotions["low"], emotions["high"])
    banded(curves, label="Cosine", ax=right).set_title("Mean differences")
    right.sharey(left)
    right.autoscale()


def dimensions(spectrum: xr.Dataset, left: Axes, right: Axes) -> None:
    """The result of `spectrum`."""
    counts = {
        "effective, centred": Series("observed", spectrum["effective_dim"]),
        "effective, uncentred": Series("observed", spectrum["effective_dim_uncentred"]),
        "participation ratio": Series("observed", spectrum["participation_ratio"]),
    }
    banded(counts, label="Dimensions", ax=left).set_ylim(bottom=0)
    shares = {
        "observed": Series("observed", spectrum["pc1_share"]),
        "implied by mean cosine": Series("null", spectrum["pc1_bound"]),
    }
    banded(shares, label="First component's share", ax=right).set_ylim(0, 1)


def matrix_and_tree(cosines: xr.DataArray, tree: xr.Dataset, left: Axes, right: Axes) -> None:
    """One layer's cosines and their dendrogram."""
    cosine_matrix(cosines, left)
    dendrogram(tree, right)


def trees(titled: Mapping[str, xr.Dataset], *panels: Axes) -> None:
    """Dendrograms, by title."""
    for ax, (title, tree) in zip(panels, titled.items(), strict=True):
        dendrogram(tree, ax).set_title(title)


def group_test(test: xr.Dataset, left: Axes, right: Axes) -> None:
    """The result of `group_test`: the predicted split among all splits."""
    curves = {
        "predicted split": Series("observed", test["statistic"]),
        "range of all splits": Series("null", xr.zeros_like(test["statistic"]), test["lowest"], test["highest"]),
    }
    banded(curves, label="Within minus between", ax=left)
    splits = test.attrs["splits"]
    lines(test["rank"], label=f"Rank among {splits} splits", ax=right).set_ylim(1.04 * splits, 1 - 0.04 * splits)


def power(curve: xr.DataArray, label: str, enough: float, ax: Axes) -> None:
    """The power of `group_power` by gap."""
    lines(curve, "gap", label=label, reference=enough, ax=ax)
    ax.set(xlabel="Planted gap: cosine within groups minus between", ylim=(0, 1.03))


def corrected_cosines(mean: xr.Dataset, each: xr.Dataset | xr.DataArray, left: Axes, right: Axes) -> None:
    """`corrected_mean`, and one layer's cosines: a row for each `cell`, or a matrix of the estimates alone."""
    banded(_correction(mean), label="Mean cosine", ax=left)
    if isinstance(each, xr.DataArray):
        cosine_matrix(each, right)
        return
    names = [f"{a} / {b}" for a, b in zip(each["concept"].to_numpy(), each["other"].to_numpy(), strict=True)]
    named = each.reset_coords(drop=True).assign_coords(cell=names)
    values, low, high = (
        side_by_side({"corrected": named[key], "raw": named["raw"]}) for key in ("estimate", "low", "high")
    )
    dots(values, "cell", low=low, high=high, label="Cosine", key="below", roles=["corrected", "observed"], ax=right)


def membership(result: xr.Dataset, left: Axes, right: Axes) -> None:
    """The `composition` of compounds, with the full span's and the corrected membership."""
    chance, mean = result.attrs["random_membership"], result.mean("concept")
    curves = {
        "matched": Series("observed", mean["matched"]),
        "mismatched": Series("control", mean["mismatched"]),
        "full span": Series("ceiling", mean["full_span"]),
        "matched, corrected mean diff.": Series("corrected", mean["corrected_matched"]),
        "mismatched, corrected mean diff.": Series("control", mean["corrected_mismatched"]),
    }
    banded(curves, label="Membership", reference=chance, ax=left)
    each = side_by_side({name: result[name].mean("layer") for name in ("matched", "mismatched")})
    label = "Membership, mean over layers"
    dots(each, label=label, reference=chance, key="below", roles=["observed", "control"], ax=right)


def against_controls(probes: xr.DataArray, corrected: xr.DataArray, left: Axes, right: Axes) -> None:
    """Mean cosines by layer, along one more axis whose first entry is the study's own and the rest controls."""
    controls: list[Role] = ["control" for _ in range(probes.size // probes.sizes["layer"] - 1)]
    shared: dict[str, Any] = {"label": "Mean cosine", "reference": 0, "key": "below"}
    lines(corrected, roles=["corrected", *controls], ax=left, **shared)
    lines(probes, roles=["observed", *controls], ax=right, **shared)
    left.set_title("Mean differences, corrected")
    right.set_title("Probes")
    right.sharey(left)
    right.autoscale()


def replication(result: xr.Dataset, layer: int, left: Axes, right: Axes) -> None:
    """The result of `alignment`."""
    cosine_matrix(result["corrected"].sel(layer=layer), left).set(xlabel="Second set", ylabel="This study")
    curves = {
        "the same, corrected": Series("corrected", result["corrected_same"]),
        "different, corrected": Series("control", result["corrected_different"]),
        "the same, raw": Series("observed", result["matched"].mean("concept")),
    }
    banded(curves, label="Cosine across sets", reference=0, ax=right)


def _correction(mean: xr.Dataset) -> dict[str, Series]:
    return {
        "raw": Series("observed", mean["raw"]),
        "corrected": Series("corrected", mean["estimate"], mean["low"], mean["high"]),
        "ceiling of the raw cosine": Series("ceiling", mean["ceiling"]),
    }
