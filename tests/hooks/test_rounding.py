"""Rounding is never reported as an effect. Half-precision models are scored in float32 arithmetic, or refused."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import mfgeom as mg
from mfgeom.engine import budget, precision, resume, rounding, trials
from mfgeom.engine.forward import Mode
from mfgeom.models.info import info_of, is_legacy
from tests import tiny

PROMPTS = mg.data.prompts()[:6]
DIRS = tiny.random_directions(["care"])


def effects(model):
    """Of a dose that is lost in rounding, of a real one, and to first order."""
    swept = mg.steering.sweep(model, DIRS, PROMPTS, layers=[1], doses=[1e-4, 0.3], controls=0)["effect"]
    slopes = mg.steering.slopes(model, DIRS, PROMPTS, controls=0)["effect"]
    return swept.isel(dose=0), swept.isel(dose=1), slopes


def dtypes(model):
    return [tensor.dtype for tensor in info_of(model).kind.root.state_dict().values()]


@pytest.mark.parametrize(
    ("architecture", "dtype"), [*((name, "bfloat16") for name in tiny.ARCHITECTURES), ("llama", "float16")]
)
def test_effects_are_those_of_the_rounded_weights_in_float32(architecture, dtype, tmp_path):
    tiny.build(architecture).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    half, full = (mg.load_model(tmp_path, device="cpu", dtype=name) for name in (dtype, "float32"))
    if is_legacy():  # It stores its rotary tables in half precision too.
        full = mg.load_model(tmp_path, device="cpu", dtype=dtype).to(torch.float32)
    before, captured = dtypes(half), mg.capture(half, tiny.TEXTS).values
    found = effects(half)
    assert abs(found[0]).max() < 0.005 < abs(found[1]).max()
    for ours, theirs in zip(found, effects(full), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=2e-3)
    assert dtypes(half) == before and torch.equal(mg.capture(half, tiny.TEXTS).values, captured)


@pytest.mark.skipif(is_legacy(), reason="TransformerLens 3.9 takes no device map")
def test_offloaded_weights_are_widened_and_narrowed_again(folder):
    places = {"model.embed_tokens": "disk", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "disk"}
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(tiny.LAYERS)}
    offloaded = mg.load_model(folder, dtype="bfloat16", device_map=places)
    before = dtypes(offloaded)
    for ours, theirs in zip(effects(offloaded), effects(mg.load_model(folder, dtype="bfloat16")), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=2e-3)
    assert dtypes(offloaded) == before


def test_one_block_at_a_time_is_in_float32_and_an_error_leaves_none(folder):
    model, wide = mg.load_model(folder, device="cpu", dtype="bfloat16"), []
    before = dtypes(model)

    def look(stream, hook):
        matrices = [next(weight for weight in block.parameters() if weight.ndim > 1) for block in model.blocks]
        wide.append([matrix.dtype == torch.float32 for matrix in matrices])
        raise KeyboardInterrupt

    with model.hooks(fwd_hooks=[("blocks.2.hook_mlp_out", look)]), pytest.raises(KeyboardInterrupt):
        mg.steering.score(model, PROMPTS)
    assert wide == [[False, False, True, False]] and dtypes(model) == before


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_backward_pass_keeps_no_float32_copy_of_a_finished_block(folder_of, architecture):
    model, copies, alive = mg.load_model(folder_of(architecture), device="cpu", dtype="bfloat16"), [], []

    def note(stream, hook):
        matrices = [weight for weight in model.blocks[1].parameters() if weight.ndim > 1]
        copies[:] = [StorageWeakRef(matrix.untyped_storage()) for matrix in matrices]

    def count(stream, hook):
        alive.append(sum(not copy.expired() for copy in copies))

    with model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", note), ("blocks.3.hook_mlp_out", count)]):
        mg.steering.slopes(model, DIRS, PROMPTS, controls=0)
    assert copies and set(alive) == {0}


def test_rounding_neither_hides_a_wrong_shortcut_nor_condemns_a_right_one(folder, monkeypatch):
    """The fault moves the logits by less than bfloat16's tolerance."""
    info = info_of(mg.load_model(folder, device="cpu", dtype="bfloat16"))
    tried = trials.Trials(info)
    assert tried.sharing() and tried.caching() and tried.resuming(1)
    monkeypatch.setattr(resume.Replay, "_record", tiny.recording_times(1.01))
    assert trials.relative_error(trials._resumed(2, info, Mode()), tried._plain(False)) < info.tolerance
    assert not tried.resuming(2)


def test_the_check_states_the_floor(folder):
    row = mg.check_model(mg.HookConfig(str(folder), dtype="bfloat16")).set_index("check")
    assert "in float32 arithmetic" in row["detail"]["rounding cannot pass for an effect"]


def test_a_floor_that_float32_does_not_cure_is_refused_and_fails_the_check(tmp_path, monkeypatch):
    def unable(*args):
        raise RuntimeError("These layers cannot be widened.")

    monkeypatch.setattr("mfgeom.engine.forward.widen", unable)
    config = mg.HookConfig(str(tiny.save(tmp_path, initializer_range=1.0)), dtype="bfloat16")
    model = mg.load_model(config)
    assert rounding._floor(info_of(model), False) > rounding.TOLERABLE
    for call in (mg.steering.sweep, mg.steering.slopes):
        with pytest.raises(mg.MfgeomError, match=r'rounding alone .* dtype="float32"'):
            call(model, DIRS, PROMPTS, controls=0)
    assert mg.check_model(config).set_index("check")["passed"]["rounding cannot pass for an effect"] is False


def test_a_model_may_keep_its_own_precision_and_then_records_its_floor(folder, monkeypatch):
    widened = mg.steering.sweep(mg.load_model(folder, dtype="bfloat16"), DIRS, PROMPTS, controls=0)
    monkeypatch.setattr("mfgeom.engine.forward.widen", lambda *_: pytest.fail("weights were widened"))
    monkeypatch.setattr(trials.Trials, "_passes", lambda *_: True)
    model = mg.load_model(folder, dtype="bfloat16", float32_scores=False)
    for found in (mg.steering.sweep(model, DIRS, PROMPTS, controls=0), mg.steering.score(model, PROMPTS)):
        assert found.attrs["rounding_floor"] > 100 * widened.attrs["rounding_floor"] > 0


def test_blocks_that_are_skipped_are_not_widened(folder, monkeypatch):
    model, widened, forward = mg.load_model(folder, device="cpu", dtype="bfloat16"), [], precision._forward
    sweep = partial(mg.steering.sweep, model, DIRS, PROMPTS, layers=[2], doses=[0.1], controls=0)
    sweep()
    monkeypatch.setattr(precision, "_forward", lambda *args, **kwargs: widened.append(1) or forward(*args, **kwargs))
    sweep()
    assert len(widened) == tiny.LAYERS + 1


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_slopes_are_the_same_when_blocks_are_recomputed(architecture, folder_of, monkeypatch):
    model = mg.load_model(folder_of(architecture), device="cpu", dtype="bfloat16")
    expected = mg.steering.slopes(model, DIRS, PROMPTS, controls=0)["effect"]
    monkeypatch.setattr(budget, "CPU_BYTES", 1)
    np.testing.assert_allclose(mg.steering.slopes(model, DIRS, PROMPTS, controls=0)["effect"], expected, atol=1e-3)
    assert info_of(model).fast_paths["recomputed blocks, with gradients"]
