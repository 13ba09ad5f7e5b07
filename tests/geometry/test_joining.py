"""Concatenated directions behave as they did in their own sets."""

from dataclasses import replace

import pytest
import torch

import mfgeom as mg


@pytest.fixture(scope="module")
def parts(acts):
    return [
        mg.fit(acts.train.select(acts.train.stimuli.of_concepts(*names)), estimator)
        for names, estimator in ((["care", "liberty"], mg.mean_diff), (["sanctity"], mg.adam_probe))
    ]


def test_thresholds_centres_norms_and_controls_are_kept(acts, parts):
    joint = mg.concatenate(*parts)
    for part in parts:
        own = joint.select(part.concepts)
        assert (mg.accuracy(own, acts.test) == mg.accuracy(part, acts.test)).all()
        before, after = (torch.einsum("lcd,ld->lc", dirs.values, dirs.centre) for dirs in (part, own))
        assert torch.allclose(before, after, atol=1e-6)
    assert torch.allclose(joint.norms, (parts[0].norms + parts[1].norms) / 2)
    assert torch.equal(joint.select(parts[1].concepts).controls, parts[1].controls)
    assert torch.equal(joint.select(parts[1].concepts).lengths, parts[1].lengths)


def test_the_provenance_is_of_all_the_sets(parts):
    bare = mg.Directions.from_tensor(parts[0].values, ["x", "y"])
    made = mg.concatenate(bare, *parts).provenance
    assert made.estimator == "mean_diff + adam_probe" and made.revision == parts[1].provenance.revision
    assert all(part.provenance.data_hash in made.data_hash for part in parts)


@pytest.mark.parametrize("change", [{"revision": "other"}, {"pooling": "last"}, {"site": "mlp_out"}])
def test_sets_that_were_read_differently_are_refused(parts, change):
    other = replace(parts[1], provenance=replace(parts[1].provenance, **change))
    with pytest.raises(mg.MfgeomError, match=next(iter(change.values()))):
        mg.concatenate(parts[0], other)


def test_a_set_without_draws_is_repeated_along_them(acts, parts):
    draws = mg.bootstrap(acts.train, mg.mean_diff, 3).select("loyalty")
    joint = mg.concatenate(parts[0], draws)
    assert torch.equal(joint.bias[2], torch.cat([parts[0].bias, draws.bias[2]], dim=-1))
