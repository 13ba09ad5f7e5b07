"""`compare`: the cosines between Mold and Gold in each model, and what training changed."""

import operator
from collections.abc import Callable, Mapping
from typing import TypeVar

import xarray as xr

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.results import stack
from mfgeom.core.vectors import Vectors
from mfgeom.geometry.means.classes import bootstrap_means, class_means, permuted_means
from mfgeom.geometry.means.differences import over_layers
from mfgeom.rewards.vectors.corrected import difference, linearised_cosine, mean_products, two_sided, variance
from mfgeom.rewards.vectors.cosines import NO_STRUCTURE, geometry, reward_vectors
from mfgeom.stats.intervals import central, interval, t_interval
from mfgeom.stats.pvalues import p_value, t_p

CHANGES = {"change": "naive", "change from unrewarded": "unrewarded"}
"""Each difference along `model`, and the model that it takes from the trained one."""

Result = TypeVar("Result", xr.DataArray, xr.Dataset)


@in_full_precision
def compare(
    trained: Activations, naive: Activations, n: int = 500, seed: int = 0, unrewarded: Activations | None = None
) -> xr.Dataset:
    """Both cosines between Mold and Gold by layer in each model, and their differences.

    Sampling noise pulls a raw cosine toward `NO_STRUCTURE`, so a model that is only noisier seems to have
    changed. Judge by the corrected cosines. All intervals leave out how much training runs differ.

    Args:
        trained: The checkpoint's activations, from `extract`.
        naive: The maze-naive model's, on the same trajectories.
        n: Draws for the raw cosines' bootstrap, and for the permuted labels.
        seed: For those draws.
        unrewarded: Those of a control that was trained as long on a task with no reward.

    Returns:
        A dataset over `(model, measure, layer)`. `model` is `trained`, `naive` and their `change`, and with the
        control also `unrewarded` and `change from unrewarded`.

        - `corrected`: the cosine that unlimited trajectories would give, with a 95% interval `corrected_low` to
          `corrected_high`. NaN where a vector cannot be told from noise. `p` tests whether it is below
          `NO_STRUCTURE`, or a change below 0.
        - `overall`, with `overall_low` and `overall_high`: the corrected cosine of all layers together, in
          which a layer counts as far as its vectors are long beside its activations. `summary_p` tests it under
          the statistic `mean`, and the lowest layer, with Bonferroni's correction, under `minimum`.
        - `cosine`: the paper's raw cosine, with `low` and `high` from the paired `bootstrap`. `null` holds it
          under permuted labels, 95% of it from `null_low` to `null_high`.
        - `summary`: the raw `mean` and `minimum`, with `summary_low`, `summary_high` and `summary_null`. The
          minimum is at the layer `argmin`.
        - `length_p` `(model, layer)`: whether the vectors are longer than permuted labels make them.
    """
    models = {"trained": trained, "naive": naive} | ({} if unrewarded is None else {"unrewarded": unrewarded})
    for other in models.values():
        if trained.stimuli.data_hash != other.stimuli.data_hash or trained.values.shape != other.values.shape:
            raise MfgeomError(
                "The models must be read on the same trajectories, at the same layers and width, not "
                f"{trained!r} and {other!r}."
            )
    result = _raw(models, n, seed).merge(_corrected(models), join="left", compat="no_conflicts")
    return result.assign_attrs(trained.provenance.attrs(), naive=naive.provenance.describe(), p_floor=1 / (n + 1))


def centred_cosines(acts: Activations, layer: int, n: int, seed: int) -> xr.Dataset:
    """The raw cosines between the centred class means at one layer, over `pair`, with bootstrap intervals."""
    means = class_means(acts.at(layer)), bootstrap_means(acts.at(layer), n, seed)
    whole, draws = (geometry(part)["centred_cosine"].isel(layer=0) for part in means)
    return interval(whole, draws).clip(-1, 1)


def _corrected(models: Mapping[str, Activations]) -> xr.Dataset:
    """A mean of the layers' cosines would have to drop the noisy ones, and that choice biases the rest."""
    products = {name: mean_products(acts) for name, acts in models.items()}
    by_layer = _tested(products)
    overall = _tested({name: own.sum("layer") for name, own in products.items()})
    lowest_p = (by_layer["p"].min("layer") * by_layer.sizes["layer"]).clip(max=1)
    return xr.Dataset(
        {
            "corrected": by_layer["estimate"],
            "corrected_low": by_layer["low"],
            "corrected_high": by_layer["high"],
            "p": by_layer["p"],
            "overall": overall["estimate"],
            "overall_low": overall["low"],
            "overall_high": overall["high"],
            "summary_p": stack("statistic", {"mean": overall["p"], "minimum": lowest_p}),
        }
    ).transpose("model", "measure", ...)


def _tested(products: Mapping[str, xr.Dataset]) -> xr.Dataset:
    cosines = _with_changes({name: two_sided(linearised_cosine(own)) for name, own in products.items()}, difference)
    value, degrees = cosines["value"], cosines.sizes["residual"]
    below, above = variance(cosines).drop_vars("side").transpose("side", ...)
    low, high = t_interval(value, below, degrees)[0], t_interval(value, above, degrees)[1]
    no_structure = value["measure"].copy(data=[NO_STRUCTURE[name] for name in value["measure"].to_numpy()])
    tested_against = no_structure.where(~_is_change(value), 0.0)
    p = t_p(tested_against - value, above, degrees)
    return _in_range(xr.Dataset({"estimate": value, "low": low, "high": high})).assign(p=p)


def _raw(models: Mapping[str, Activations], n: int, seed: int) -> xr.Dataset:
    parts = {name: _resampled(acts, n, seed) for name, acts in models.items()}
    estimate, draws, null = (
        _with_changes({name: part[kind] for name, part in parts.items()}) for kind in ("cosine", "bootstrap", "null")
    )
    by_layer = _bounded(estimate, draws, null).rename(estimate="cosine").assign(bootstrap=draws)
    overall = _bounded(*map(_summary, (estimate, draws, null)))
    overall = overall.rename({name: f"summary_{name}" for name in overall}).rename(summary_estimate="summary")
    result = xr.merge([by_layer, overall, over_layers(estimate)[["argmin", "layers"]]], combine_attrs="drop")
    result["length_p"] = stack("model", {name: part["length_p"] for name, part in parts.items()})
    return result


def _resampled(acts: Activations, n: int, seed: int) -> dict[str, xr.DataArray]:
    """The draws depend on the trajectories and the seed alone, so all models get the same ones."""
    means, permuted = class_means(acts), permuted_means(acts, n, seed)
    length, null_length = ((reward_vectors(part).lengths() ** 2).sum("concept") for part in (means, permuted))
    return {
        "cosine": _curves(means),
        "bootstrap": _curves(bootstrap_means(acts, n, seed)),
        "null": _curves(permuted),
        "length_p": p_value(length, null_length).where(length > 0),
    }


def _curves(means: Vectors) -> xr.DataArray:
    result = geometry(means)
    return stack("measure", {name: result[f"{name}_cosine"] for name in NO_STRUCTURE})


def _summary(curves: xr.DataArray) -> xr.DataArray:
    return over_layers(curves)[["mean", "minimum"]].to_dataarray("statistic")


def _bounded(estimate: xr.DataArray, draws: xr.DataArray, null: xr.DataArray) -> xr.Dataset:
    low, high = central(null)
    return _in_range(interval(estimate, draws)).assign(null=null, null_low=low, null_high=high)


def _with_changes(results: Mapping[str, Result], minus: Callable[[Result, Result], Result] = operator.sub) -> Result:
    """Stacked along `model`, with each control followed by the trained model's difference from it."""
    parts = {"trained": results["trained"]}
    for change, control in CHANGES.items():
        if control in results:
            parts |= {control: results[control], change: minus(results["trained"], results[control])}
    return stack("model", parts)


def _is_change(result: xr.DataArray | xr.Dataset) -> xr.DataArray:
    return result["model"].isin(list(CHANGES))


def _in_range(cosines: xr.Dataset) -> xr.Dataset:
    limit = xr.where(_is_change(cosines), 2.0, 1.0)
    return cosines.clip(-limit, limit)
