"""Files that version 3 of each tensor format wrote. Never rewrite them: every later mfgeom must open them, whole."""

from pathlib import Path

import pytest
import torch

import mfgeom as mg

V3 = Path(__file__).parent / "v3"


@pytest.mark.parametrize(("kind", "name"), [(mg.Directions, "directions"), (mg.Vectors, "vectors")])
def test_what_they_were_fitted_on_is_kept(kind, name):
    found = kind.load(V3 / f"{name}.safetensors")
    assert (found.concepts, found.layers) == (("care",), (7,))
    assert torch.equal(found.values, torch.tensor([[[0.6, 0.8]]]))
    assert found.fitted.holds("the nurse  stayed late.") and not found.fitted.holds("The nurse left early.")
    assert (found.fitted.rows, found.fitted.label_floors) == ({"care": "abc"}, {"care": 0.25})
