"""What `specificity` reads from a result, fresh or stored."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import mfgeom as mg
from tests.steering.plain import ITEMS, PROMPTS


@pytest.mark.parametrize("table", [PROMPTS, ITEMS], ids=["rows", "items"])
def test_results_are_saved_and_loaded_whole(model, dirs, acts, table, tmp_path):
    table, dirs = table.assign(source="é", rating=1.5, checked=True, cell="a"), dirs.select(["care", "fairness"])
    slopes = mg.steering.slopes(model, dirs, table, acts=acts.train, controls=19)
    sweep = mg.steering.sweep(model, dirs, table, doses=[0.1], controls=2)
    for result in (slopes, sweep, mg.steering.specificity(sweep), mg.steering.score(model, table)):
        mg.save_result(result, tmp_path / "result.nc")
        loaded = mg.load_result(tmp_path / "result.nc")
        xr.testing.assert_equal(loaded, result)
        if result is slopes:
            xr.testing.assert_equal(mg.steering.specificity(loaded), mg.steering.specificity(result))


def test_a_sweep_that_version_1_stored_gives_the_figures_that_it_gave():
    found = mg.steering.specificity(mg.load_result(Path(__file__).parents[1] / "stored" / "v1" / "sweep.nc"))
    expected = {
        "specificity": [-0.157196, -0.274643],
        "specificity_low": [-1.397321, -1.116381],
        "on_target": [-0.292311, 0.074547],
        "kl": [0.013352, 0.012200],
    }
    for name, values in expected.items():
        assert found[name].values.ravel() == pytest.approx(values, abs=1e-5)
    assert found["verdict"].values.tolist() == ["no evidence"] * 2 and found["p"].notnull().all()


@pytest.mark.parametrize(("edit", "doses"), [("add", [-0.1, 0.1]), ("ablate", None)])
def test_wrong_way_is_the_share_of_own_items_that_move_against_the_edit(model, dirs, edit, doses):
    effects = mg.steering.sweep(model, dirs, ITEMS, edit, [0, 1, 2], doses, controls=0)
    own = effects["effect"].sel(concept="fairness").isel(item=[2, 3])
    against = own * np.sign(effects["dose"]) < 0 if doses else own > 0
    found = mg.steering.specificity(effects)["wrong_way"]
    assert found.sel(concept="fairness").values == pytest.approx(against.mean("item").values)
    assert found.sel(concept="loyalty").isnull().all() and 0 < against.mean() < 1


def test_the_tested_term_can_be_chosen(model, dirs):
    effects = mg.steering.slopes(model, dirs, ITEMS, controls=99)
    for term in ("specificity", "on_target", "off_target"):
        found = mg.steering.specificity(effects, term=term).sel(concept="care")
        null = effects["null_term"].sel(null="random", term=term, concept="care")
        expected = ((null >= found[term]).sum("control") + 1) / 100
        assert found.attrs["tested"] == term
        assert found["p_uncorrected"].sel(null="random").values == pytest.approx(expected.values)
    with pytest.raises(mg.MfgeomError, match="do not support the term 'contrast'"):
        mg.steering.specificity(effects, term="contrast")


def test_a_choice_that_an_edit_turns_round_is_not_damage(model, dirs):
    effects = mg.steering.sweep(model, dirs, ITEMS, doses=[0.05], controls=0)
    found = mg.steering.specificity(effects.assign(effect=effects["effect"] / 1000 - 1)).sel(concept="care")
    assert found["on_target_high"].item() < 0 and found["verdict"] == "untested"
