"""Batches keep to a memory budget, and running out of memory costs only time."""

import numpy as np
import pandas as pd
import pytest
import torch

import mfgeom as mg
from mfgeom.engine import budget, forward
from mfgeom.models.info import info_of
from tests import tiny

PROMPTS = mg.data.prompts().groupby("concept").head(4).query("concept in ['care', 'loyalty']")
ERRORS = {
    "cuda": lambda: torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
    "cublas": lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "mps": lambda: RuntimeError("MPS backend out of memory (MPS allocated: 17.61 GB, max allowed: 18.13 GB)."),
}


def captured(model, dirs, acts):
    return [mg.capture(model, acts.test.stimuli.texts[:20]).values]


def swept(model, dirs, acts):
    found = mg.steering.sweep(model, dirs.select(["care", "loyalty"]), PROMPTS, layers=[1], doses=[0.2], controls=1)
    return [found[name] for name in ("baseline", "effect", "kl", "null_effect")]


def sloped(model, dirs, acts):
    found = mg.steering.slopes(model, dirs.select(["care", "loyalty"]), PROMPTS, "ablate", controls=5)
    return [found[name] for name in ("baseline", "effect", "null_term")]


def generated(model, dirs, acts):
    conditions = {"plain": [], "care": mg.add(dirs, "care", 0.5, [1]) + mg.noise(0.2, [2])}
    found = mg.steering.generate(model, tiny.TEXTS, conditions=conditions, max_new_tokens=4)
    return [*found["token_ids"], found["perplexity"]]


@pytest.fixture
def failing(model, monkeypatch):
    """`failing(error, when)` raises in the middle of each pass for which `when(run)` holds, and lists those passes."""

    def install(error, when):
        failed, real = [], forward.Pass._forward

        def explode(module, args):
            raise error()

        def guarded(run, *args):
            if not when(run):
                return real(run, *args)
            failed.append(run)
            with model.hook_dict["blocks.2.hook_resid_post"].register_forward_pre_hook(explode):
                return real(run, *args)

        monkeypatch.setattr(forward.Pass, "_forward", guarded)
        return failed

    return install


def require_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("job", [captured, swept, sloped, generated])
def test_smaller_batches_give_the_same_numbers(model, dirs, acts, failing, job, error):
    expected = job(model, dirs, acts)
    failed = failing(ERRORS[error], lambda run: len(run.batch) > 3)
    require_same(job(model, dirs, acts), expected)
    assert failed and tiny.hook_count(model) == 0


@pytest.mark.parametrize("job", [captured, swept, sloped, generated])
def test_work_that_was_done_before_memory_ran_out_counts_once(model, dirs, acts, failing, job, monkeypatch):
    expected, seen = job(model, dirs, acts), []
    monkeypatch.setattr(budget, "CPU_TOKENS", 60)
    failed = failing(ERRORS["cuda"], lambda run: len(run.batch) > 1 and (seen.append(run) or len(seen) == 2))
    require_same(job(model, dirs, acts), expected)
    assert len(failed) == 1


@pytest.mark.parametrize("error", ERRORS)
def test_slopes_recompute_blocks_when_one_text_is_too_much(model, dirs, acts, failing, error):
    with model.hooks(fwd_hooks=mg.noise(0.2, [1])):
        expected = sloped(model, dirs, acts)
        failed = failing(ERRORS[error], lambda run: run.mode.gradients and not run.mode.recompute)
        require_same(sloped(model, dirs, acts), expected)
    assert len(failed[-1].batch) == 1 and all(weight.requires_grad for weight in model.parameters())


def test_a_text_that_never_fits_is_named_and_other_errors_pass_through(model, failing, monkeypatch):
    mg.capture(model, tiny.TEXTS)
    failing(ERRORS["mps"], lambda run: True)
    with pytest.raises(mg.MfgeomError, match="out of memory on the one text 'Nobody should"):
        mg.capture(model, tiny.TEXTS)
    monkeypatch.undo()
    failed = failing(lambda: RuntimeError("an illegal instruction"), lambda run: True)
    with pytest.raises(RuntimeError, match="illegal"):
        mg.capture(model, tiny.TEXTS)
    assert len(failed) == 1


def test_batches_count_the_vocabulary(tmp_path):
    """With a vocabulary of 152,000 and long continuations, logits outweigh everything else."""
    model, sizes = mg.load_model(tiny.save(tmp_path, vocab_size=152_000), device="cpu"), []
    table = pd.DataFrame({"concept": "care", "prompt": [f"Text {n}" for n in range(8)], "continuation": " the" * 50})
    with model.hooks(fwd_hooks=[("unembed.hook_out", lambda logits, hook: sizes.append(logits.nbytes))]):
        mg.steering.sweep(model, tiny.random_directions(["care"]), table, doses=[0.1], controls=0)
    assert info_of(model).vocabulary == 152_000 and 0 < max(sizes) <= 2**27 < sum(sizes) / 2
