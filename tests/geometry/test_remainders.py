"""A family of concepts as its shared axis and what is left of each."""

import torch

import mfgeom as mg
from mfgeom.geometry.spans.remainders import SHARED, remainder_name, with_remainders


def test_remainders_are_the_mean_differences_without_their_mean():
    acts = mg.planted(0.6, concepts=4, layers=2, noise=0.3)[0].train
    names, own = acts.stimuli.concepts, mg.fit(acts, mg.mean_diff, controls=0)
    gaps = own.values * own.lengths.unsqueeze(-1)
    axis = torch.nn.functional.normalize(gaps.mean(1, keepdim=True), dim=-1)
    rest = torch.nn.functional.normalize(gaps - (gaps * axis).sum(-1, keepdim=True) * axis, dim=-1)
    found = mg.fit(with_remainders(acts), mg.mean_diff, controls=0)
    assert found.concepts == (*names, SHARED, *map(remainder_name, names))
    torch.testing.assert_close(found.values, torch.cat([own.values, axis, rest], dim=1), atol=1e-5, rtol=0)
