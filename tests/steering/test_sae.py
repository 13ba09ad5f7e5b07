"""The recipe of docs/recipes.md, on a tiny SAELens autoencoder."""

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import mfgeom as mg
from tests import tiny
from tests.steering.plain import PROMPTS

FEATURES, DEAD, PLANTED = 16_000, 3, 15_000


@pytest.fixture(scope="module")
def sae(dirs):
    torch.manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=tiny.WIDTH, d_sae=FEATURES))
    sae.W_dec.data[DEAD], sae.W_dec.data[PLANTED] = 0, 2 * dirs.values[1, 0]
    return sae


@pytest.fixture(scope="module")
def features(sae):
    return mg.Directions.from_tensor(sae.W_dec.unsqueeze(0), layers=[1], dead=True)


def test_the_nearest_feature_is_the_planted_one(dirs, features):
    cosines = mg.cosine(dirs, features).sel(layer=1, concept="care").to_series()
    assert cosines.idxmax() == str(PLANTED) and cosines.index[cosines.isna()].tolist() == [str(DEAD)]


def test_a_fitted_slope_is_that_of_raising_the_features_activation(model, sae, features):
    prompts = PROMPTS.drop(columns="concept")
    found = mg.steering.slopes(model, features, prompts, scale="fitted", controls=0)
    one = torch.nn.functional.one_hot(torch.tensor(PLANTED), FEATURES).float()
    step = (sae.decode(one) - sae.decode(0 * one)).detach()

    def score(activation):
        edit = tiny.sparing_start(lambda stream: stream + activation * step)
        hooks = [("blocks.1.hook_resid_post", lambda stream, hook: edit(stream))]
        return mg.steering.score(model, prompts, hooks)["score"].values

    expected = (score(0.01) - score(-0.01)) / 0.02
    assert found["effect"].sel(layer=1, concept=str(PLANTED)).values == pytest.approx(expected, abs=3e-3)
    assert found.nbytes < 2_000_000


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_every_feature_but_the_dead_one_has_the_slope_that_it_has_alone(model, features, edit, monkeypatch):
    monkeypatch.setattr("mfgeom.steering.effects.kinds.CHUNK_VALUES", 100_000)
    prompts = PROMPTS.drop(columns="concept")
    found, alone = (
        mg.steering.specificity(mg.steering.slopes(model, own, prompts, edit, controls=0))["contrast"].to_series()[1]
        for own in (features, features.select(str(PLANTED)))
    )
    assert found.index[found.isna()].tolist() == [str(DEAD)]
    assert found[str(PLANTED)] == pytest.approx(alone.item(), abs=1e-4)
