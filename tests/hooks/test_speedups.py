"""Fast paths that change what is computed, and not what comes out."""

import os
import platform
import subprocess
import sys

import pandas as pd
import pytest
import torch

import mfgeom as mg
from mfgeom.core.matmul import input_gradient
from mfgeom.engine import loop, sharing
from mfgeom.models.info import is_legacy
from tests import tiny


@pytest.mark.parametrize("columns", [slice(0, 12), slice(0, 4), slice(4, 8), slice(8, 12), slice(0, 0), [1, 10]])
@pytest.mark.parametrize("batch", [(), (3, 5)])
def test_skipping_zero_columns_leaves_the_gradient_as_it_is(columns, batch):
    generator = torch.Generator().manual_seed(0)
    weight, gradient = torch.randn(12, 7, generator=generator), torch.zeros(*batch, 12)
    gradient[..., columns] = torch.randn(gradient[..., columns].shape, generator=generator)
    torch.testing.assert_close(input_gradient(gradient, weight), gradient @ weight)


def test_a_gradient_that_is_not_finite_stays_so():
    gradient = torch.zeros(2, 12)
    gradient[0, 5] = torch.nan
    assert input_gradient(gradient, torch.ones(12, 7))[0].isnan().all()


@pytest.mark.parametrize(("architecture", "temperature"), [("llama", 0), ("olmoe", 1)])
def test_conditions_share_steps_while_their_replies_agree(architecture, temperature, model_of, monkeypatch):
    model, dirs, shared = model_of(architecture), tiny.random_directions(), []
    conditions = {"plain": [], "again": [], "halved": mg.edit(lambda stream: stream / 2, [1])}
    conditions |= {dose: mg.add(dirs, "care", dose, [2], scale="raw") for dose in (0.001, 0.01, 0.1, 1, 10, 100)}
    options = {"conditions": conditions, "max_new_tokens": 4, "temperature": temperature, "perplexity": False}
    uncached = mg.steering.generate(model, tiny.TEXTS, use_cache=False, **options)
    gather = sharing._Plan.gather
    monkeypatch.setattr(sharing._Plan, "gather", lambda plan, x: shared.append(x.shape[1]) or gather(plan, x))
    together = mg.steering.generate(model, tiny.TEXTS, **options)
    assert together["token_ids"].tolist() == uncached["token_ids"].tolist()
    assert 1 in shared, "single steps should be shared"
    assert together["text"].nunique() > len(tiny.TEXTS), "some replies should part"


_FAULTS = """
import resource
from mfgeom.engine.allocator import freed_memory_kept

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(2**23) for _ in range(16)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with freed_memory_kept():
    kept = [faults() for _ in range(3)][-1]
print(kept, [faults() for _ in range(3)][-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_kept_only_while_passes_run():
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    kept, after = map(int, subprocess.check_output([sys.executable, "-c", _FAULTS], env=plain).split())
    assert 10 * kept < after


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_long_opening_runs_once_and_changes_nothing(architecture, model_of, folder_of, monkeypatch):
    openings, run_prefix = [], loop.run_prefix
    monkeypatch.setattr(loop, "run_prefix", lambda *args: openings.append(args[2]) or run_prefix(*args))
    opening = f"{tiny.TEXTS[2]} {tiny.TEXTS[4]}"
    texts = [f"{opening} {' '.join(text.split()[: 2 + n])}" for n, text in enumerate(tiny.TEXTS[0:5:2] * 2)]
    found = mg.capture(model_of(architecture), texts, positions=-1).values
    reference = tiny.plain(folder_of(architecture))
    expected = torch.stack([tiny.forward(reference, tiny.ids(text))[1][:, -1] for text in texts], dim=1)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert len(openings) == 1 and openings[0] >= len(tiny.ids(opening))


@pytest.mark.skipif(is_legacy(), reason="HookedTransformer has no linear layers")
@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("site", ["attn.hook_z", "hook_attn_out", "mlp.hook_post", "hook_mlp_out"])
def test_positions_are_shared_under_an_edit_inside_a_block(model, monkeypatch, site, layer):
    table = pd.DataFrame({"prompt": tiny.TEXTS, "continuation": " the"})
    shared, gather = [], sharing._Plan.gather

    hooks = mg.edit(torch.tanh, [layer], site=site)
    monkeypatch.setattr(sharing._Plan, "gather", lambda plan, x: shared.append(x.shape) or gather(plan, x))
    with model.hooks(fwd_hooks=hooks):
        expected = [model(torch.tensor([tiny.ids(text)]))[0, -1].log_softmax(-1) for text in tiny.TEXTS]
        expected = torch.stack(expected)[:, tiny.ids(" the")[1]].detach().numpy()
        assert mg.steering.score(model, table)["score"].values == pytest.approx(expected, abs=1e-4)
        shared.clear()  # The first call also ran the trials.
        mg.steering.score(model, table)
    assert shared
    assert mg.steering.score(model, table, hooks)["score"].values == pytest.approx(expected, abs=1e-4)
