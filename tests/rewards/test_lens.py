"""The logit lens against the Hugging Face model's own weights."""

import copy

import numpy as np
import pytest
import torch

import mfgeom as mg
from mfgeom.models.info import is_legacy
from tests import tiny


def linear_part_of_norm(plain, vectors):
    base = plain.base_model
    norm = next(getattr(base, name) for name in ("ln_f", "norm", "final_layer_norm") if hasattr(base, name))
    centred = vectors - vectors.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else vectors
    return centred * (norm.weight + (plain.config.model_type == "gemma2"))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "neox"])
@torch.no_grad()
def test_scores_and_tokens(name, scaled, model_of, folder_of):
    dirs, plain = tiny.random_directions(), tiny.plain(folder_of(name))
    vectors = linear_part_of_norm(plain, dirs.values[2]) if scaled else dirs.values[2]
    scores, ids = (vectors @ plain.get_output_embeddings().weight.T).sort()
    lens = mg.logit_lens(model_of(name), dirs, 2, k=7, scaled=scaled)
    np.testing.assert_array_equal(lens["token_id"], torch.stack([ids.flip(-1)[:, :7], ids[:, :7]], dim=1))
    np.testing.assert_allclose(lens["score"].sel(end="suppressed"), scores[:, :7], atol=1e-5)
    for token, text in zip(lens["token_id"].to_numpy().flat, lens["token"].to_numpy().flat, strict=True):
        assert text in (tiny.tokenizer().decode([token]), tiny.tokenizer().convert_ids_to_tokens(int(token)))
        assert text and "\ufffd" not in text


def test_opposite_directions_overlap_crosswise(model):
    vector = tiny.random_directions().values[:, :1]
    lens = mg.logit_lens(model, mg.Directions.from_tensor(torch.cat([vector, -vector], 1), "ab"), 1, k=4)
    overlap = mg.lens_overlap(lens)
    assert overlap.sel(concept="a", other="b").to_numpy().tolist() == [[0, 1], [1, 0]]
    lens["token_id"][0, 0, :2] = [-1, -2]
    assert mg.lens_overlap(lens).sel(concept="a", end="promoted", other="b", other_end="suppressed") == 2 / 6


def test_rows_that_only_pad_the_vocabulary_are_left_out(tmp_path):
    model = mg.load_model(tiny.save(tmp_path, vocab_size=2400))
    assert mg.logit_lens(model, tiny.random_directions(), 0, k=50)["token_id"].max() < len(tiny.tokenizer())


def test_processed_weights_allow_only_the_scaled_lens(folder, model):
    processed = mg.load_model(folder)
    if is_legacy():
        state = copy.deepcopy(processed.state_dict())
        processed = type(processed)(
            type(processed.cfg).from_dict({**processed.cfg.to_dict(), "normalization_type": "RMSPre"})
        )
        processed.load_and_process_state_dict(state, center_writing_weights=False, center_unembed=False)
        processed.tokenizer = model.tokenizer
    else:
        processed.enable_compatibility_mode(disable_warnings=True)
    dirs = tiny.random_directions()
    with pytest.raises(mg.MfgeomError, match="scaled=True"):
        mg.logit_lens(processed, dirs, 1)
    ours, raw = (mg.logit_lens(each, dirs, 1, scaled=True) for each in (processed, model))
    assert ours["token_id"].equals(raw["token_id"])


@pytest.mark.parametrize(
    ("dirs", "options", "message"),
    [
        (tiny.random_directions(), {"layer": 9}, "out of range"),
        (tiny.random_directions(), {"layer": 0, "k": 0}, "k must be"),
        (mg.Directions.from_tensor(torch.ones(1, 1, 5)), {"layer": 0}, "width"),
    ],
)
def test_refusals(model, dirs, options, message):
    with pytest.raises(mg.MfgeomError, match=message):
        mg.logit_lens(model, dirs, **options)
