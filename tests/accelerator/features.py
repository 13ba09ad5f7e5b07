"""Each feature as a function `(model, dirs, acts)`, whose numbers must not depend on the device."""

import numpy as np
import torch

import mfgeom as mg
from mfgeom.models.info import info_of
from mfgeom.steering import generate, in_pass_fragility, patch_twins, readers, slopes, sweep, writers
from tests import tiny

PROMPTS = mg.data.prompts().query("concept in ['care', 'fairness']").groupby("concept").head(6)
OPENING = " ".join(tiny.TEXTS[:3])


def edits(dirs, acts):
    hooks = mg.add(dirs, "care", 0.3, [0], positions="prompt") + mg.ablate(dirs, ["care", "fairness"], [1, 2])
    return hooks + mg.noise(0.2, [1, 3]) + mg.clamp(dirs, "care", acts, [3], cap=0.5)


def captures(model, dirs, acts):
    texts = [f"{OPENING} {word}" for word in "abcdef"]
    configs = [mg.HookConfig(pooling=kind) for kind in ("mean", "last", "none")] + [mg.HookConfig(site="mlp_out")]
    found = [mg.capture(model, tiny.TEXTS, config).values for config in configs]
    return [*found, mg.capture(model, texts, positions=-1).values]


def edited_captures(model, dirs, acts):
    with model.hooks(fwd_hooks=edits(dirs, acts)):
        return [mg.capture(model, tiny.TEXTS).values]


def own_calls(model, dirs, acts):
    tokens = torch.tensor([tiny.ids(tiny.TEXTS[0])], device=info_of(model).device)
    with model.hooks(fwd_hooks=edits(dirs, acts)), torch.no_grad():
        return [model(tokens).cpu()]


def sweeps(model, dirs, acts):
    doses = torch.tensor([0.25], device=info_of(model).device)
    found = [sweep(model, dirs, PROMPTS, edit, [1, 2], doses, controls=1) for edit in ("add", "ablate")]
    return [part[name] for part in found for name in ("effect", "kl", "null_effect")]


def gradients(model, dirs, acts):
    found = [slopes(model, dirs, PROMPTS, edit, acts=acts, controls=5) for edit in ("add", "ablate")]
    return [part[name] for part in found for name in ("effect", "null_term", "words")]


def written(model, dirs, acts):
    found = writers(model, dirs.select("care"), acts.stimuli, 3, controls=5, confirm=1)
    return [found["share"], found["carried"]]


def read(model, dirs, acts):
    found = readers(model, dirs.select("care"), PROMPTS, 0, controls=5, confirm=1)
    return [found["share"], found["carried"]]


def patched(model, dirs, acts):
    return [patch_twins(model, dirs, acts.stimuli, PROMPTS, [1, 2])["effect"]]


def noisy(model, dirs, acts):
    return [in_pass_fragility(model, dirs, acts.stimuli, [1], [1.0])["score"]]


def generated(model, dirs, acts):
    conditions = {"plain": [], "edited": edits(dirs, acts)}
    found = generate(model, tiny.TEXTS[:3], conditions=conditions, monitor=dirs, max_new_tokens=3, top_p=0.9)
    return [*found["token_ids"], found["perplexity"], *found["projection"]]


def lens(model, dirs, acts):
    return [mg.logit_lens(model, dirs, 3, scaled=scaled)["score"] for scaled in (False, True)]


FEATURES = [captures, edited_captures, own_calls, sweeps, gradients, written, read, patched, noisy, generated, lens]


def require_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=2e-3, rtol=2e-3)
