"""Headlines say no more than their controls show."""

import numpy as np
import pytest
import xarray as xr

import mfgeom as mg
from mfgeom.studies.components import _confirmation
from mfgeom.studies.judgement.first_order import describe_slopes
from mfgeom.studies.section import Section
from mfgeom.studies.slopes import best_cells, table_of
from mfgeom.studies.study import Study
from mfgeom.studies.wording import layer_runs, tally


@pytest.mark.parametrize(
    ("words", "lean", "verdict"),
    [
        (1, 0, "Yes."),
        (1, 2, "Undecided: the lean toward one answer is larger than the effect."),
        (1, None, "Yes, as the answers are worded. It does not do clearly better than"),
        (0, None, "Yes, as the answers are worded. It does more than boost the training words."),
    ],
)
def test_a_decision_in_one_wording_is_set_beside_the_words_alone(words, lean, verdict):
    rng, axes = np.random.default_rng(0), ("layer", "concept", "item")
    effect = 5 + rng.normal(size=(2, 1, 30))
    nulls = ("null", "control", *axes), rng.normal(size=(1, 99, *effect.shape))
    found = xr.Dataset(
        {"effect": (axes, effect), "words": (axes, words * effect), "null_effect": nulls},
        {"layer": [0, 1], "concept": ["concept"], "about": ("item", ["concept"] * 30)},
        {"edit": "add"},
    )
    section = Section("judgement", "")
    describe_slopes(
        Study.__new__(Study),
        section,
        found if lean is None else found.assign(bias=lean * found["effect"]),
        {"directions": ["concept"]},
    )
    assert section.headlines[0].verdict.startswith(verdict)
    assert tally(mg.steering.specificity(found)["verdict"]) == "effective"


@pytest.mark.parametrize(("alone", "verdict"), [(0.2, "Yes."), (0.9, "Undecided: layer 0 mlp")])
def test_writers_that_all_depend_on_one_are_not_called_a_few_main_ones(alone, verdict):
    coords = {"concept": ["concept"], "layer": [0, 1], "component": ["mlp"]}
    shares = xr.DataArray([[[alone], [0.1]]], coords)
    ones = xr.ones_like(shares.sum(["layer", "component"]))
    result = xr.Dataset({"share": shares, "exact": shares, "estimate": shares, "exact_effect": ones, "carried": ones})
    result = result.assign(carried_p=0.05 * ones, carried_random=0 * ones.expand_dims(random_set=19))
    section = Section("components", "", findings=[""], summary={"writers": {}})
    _confirmation(section, "writers", "gap", result)
    assert section.headlines[0].verdict.startswith(verdict)


def test_names_and_layers_in_words():
    labels = xr.DataArray(["specific", "generic", "specific"], {"concept": ["a", "b", "c"]})
    assert tally(labels) == "specific for a and c; generic for b"
    holds = xr.DataArray([True, False, True, True, True], {"layer": [1, 2, 3, 4, 8]})
    assert layer_runs(holds) == "layers 1, 3 to 4 and 8"


def test_a_generic_row_shows_the_layer_and_the_slope_that_made_it_generic():
    """At layer 1 each direction raises all scores alike. At layer 0 there is only noise, with the lower p."""
    rng, axes, names = np.random.default_rng(0), ("layer", "concept", "item"), ["one", "two"]
    effect, about = rng.normal(size=(2, 2, 60)), np.repeat(names, 30)
    effect[1] += 5 - 0.5 * (about == np.array(names)[:, None])
    nulls = ("null", "control", *axes), rng.normal(size=(1, 99, *effect.shape))
    coords = {"layer": [0, 1], "concept": names, "about": ("item", about)}
    found = xr.Dataset({"effect": (axes, effect), "null_effect": nulls}, coords, {"edit": "add"})
    best = best_cells(mg.steering.specificity(found))
    table = table_of(best, "concept")
    assert table["verdict"].tolist() == ["generic"] * 2 and table["layer"].tolist() == [1, 1]
    assert (
        table["slope [95%]"].str.startswith("+4.").all() and table["slope less the others' [95%]"].str[0].eq("-").all()
    )
