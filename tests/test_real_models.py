"""What must hold on pretrained weights."""

import pytest

import mfgeom as mg

pytestmark = pytest.mark.real


@pytest.fixture(
    scope="module", params=[("HuggingFaceTB/SmolLM2-135M", 15), ("openai-community/gpt2", 6)], ids=["smollm2", "gpt2"]
)
def pretrained(request):
    name, layer = request.param
    try:
        return mg.load_model(name, layers=[layer])
    except mg.MfgeomError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip("the hub is out of reach")


def test_default_directions_separate_held_out_pairs_over_a_zero_null(pretrained):
    acts = mg.capture(pretrained, mg.data.foundations())
    assert mg.pair_accuracy(mg.fit(acts.train, mg.mean_diff), acts.test).mean() >= 0.95
    for estimator in (mg.adam_probe, mg.mean_diff):
        assert abs(mg.mean_cosine(mg.label_flips(acts.train, estimator)).mean()) < 0.02
