"""A pass is safe beside threads, metrics, PyTorch's settings and Ctrl-C, and leaves everything as it was."""

import copy
import inspect
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import mfgeom as mg
from mfgeom.core import numerics, undo
from mfgeom.engine import attention, cache, forward, kernels, sharing, trials
from mfgeom.models.info import info_of, is_legacy
from mfgeom.models.watch import Watcher
from tests import tiny

DIRS = tiny.random_directions(["care"])
TABLE = pd.DataFrame({"prompt": tiny.TEXTS, "continuation": " the boxes"})
PUSH = mg.add(DIRS, "care", 4, [1], scale="raw")
TOKENS = torch.tensor([tiny.ids(tiny.TEXTS[0])])
needs_bridge = pytest.mark.skipif(is_legacy(), reason="HookedTransformer has none of these paths")


def same(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=tolerance)


def every_pass(model):
    yield mg.capture(model, tiny.TEXTS).values
    yield mg.steering.sweep(model, DIRS, TABLE, layers=[1], controls=1)["effect"]
    yield mg.steering.slopes(model, DIRS, TABLE, controls=3)["null_term"]
    yield from mg.steering.generate(model, tiny.TEXTS[:2], PUSH, max_new_tokens=3)["token_ids"]


# Threads, metrics and hooks that call the model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_threads_take_turns(folder, dtype):
    model = mg.load_model(folder, device="cpu", dtype=dtype)
    jobs = [
        lambda: list(every_pass(model)),
        lambda: [model.run_with_hooks(TOKENS, fwd_hooks=PUSH).detach().float() for _ in range(10)],
        lambda: [model(TOKENS).detach().float() for _ in range(10)],
    ] * 2
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(lambda job: job(), jobs))
    finally:
        sys.setswitchinterval(interval)
    for found, job in zip(together[3:], jobs, strict=False):
        same(found, job())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("through", ["model", "mfgeom", "thread"])
def test_a_metric_sees_the_model_as_the_user_left_it(folder, through, dtype):
    model = mg.load_model(folder, device="cpu", dtype=dtype)

    def live():
        if through == "mfgeom":
            return float(mg.steering.score(model, TABLE[:1])["score"][0])
        with ThreadPoolExecutor(1) as pool:
            logits = model(TOKENS) if through == "model" else pool.submit(model, TOKENS).result(30)
        return logits[0, -1, 7].item()

    def results(factor):
        options = {"metric": lambda logits: factor() * logits.mul_(2).log_softmax(-1)[:, 5]}
        yield mg.steering.score(model, tiny.TEXTS, PUSH, **options)["score"]
        yield mg.steering.sweep(model, DIRS, tiny.TEXTS, controls=0, **options)["effect"]
        yield mg.steering.slopes(model, DIRS, tiny.TEXTS, controls=0, **options)["effect"]

    stored = live()
    same(results(live), results(lambda: stored))


@pytest.mark.parametrize(
    "call", [lambda m: m(TOKENS), lambda m: m.run_with_cache(TOKENS), lambda m: mg.capture(m, "A")]
)
def test_a_hook_that_enters_its_own_model_is_refused(model, call):
    for hooks in ([("blocks.1.hook_resid_post", lambda x, hook: call(model))], mg.edit(lambda x: call(model), [1])):
        with pytest.raises(mg.MfgeomError, match="in the middle of that model's own pass"):
            mg.steering.score(model, TABLE, hooks)
    assert tiny.hook_count(model) == 0 and mg.steering.score(model, TABLE)["score"].notnull().all()


def test_in_the_users_own_call_a_hook_may_call_the_model_but_not_mfgeom(model):
    inside = []

    def again(call, stream, hook):
        if not inside:
            inside.append(1)
            call()

    hooks = mg.add(DIRS, "care", 4, [2], positions=-1)
    expected = model.run_with_hooks(TOKENS, fwd_hooks=hooks)
    nested = ("blocks.1.hook_resid_post", partial(again, partial(model, TOKENS[:, :3])))
    assert torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=[nested, *hooks]), expected) and inside.pop()
    with pytest.raises(mg.MfgeomError, match="in the middle"):
        model.run_with_hooks(TOKENS, fwd_hooks=[(nested[0], partial(again, partial(mg.capture, model, "A")))])


def test_the_watcher_rests_in_our_own_passes(model, monkeypatch):
    monkeypatch.setattr(Watcher, "begin", lambda *_: pytest.fail("the watcher ran"))
    assert list(every_pass(model))


# PyTorch's settings


@contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
        assert get() == value, "the user's setting was not put back"
    finally:
        put(before)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "tf32": lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "device": lambda: torch.device("meta"),
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
}


def everything(folder, stimuli):
    model = mg.load_model(folder, device="cpu")
    acts = mg.capture(model, stimuli)
    dirs = mg.fit(acts.train, controls=2)
    hooks = mg.ablate(dirs, "care", [1]) + mg.add(dirs, "care", 0.3, [2])
    yield from (*every_pass(model), dirs.values, mg.cosine(dirs), mg.project(dirs, acts.test))
    yield mg.steering.score(model, TABLE, hooks)["score"]
    yield mg.steering.writers(model, dirs, stimuli.test, 2, controls=0)["share"]
    yield mg.logit_lens(model, dirs, 2)["score"]
    yield mg.corrected_cosine(acts)


@pytest.mark.parametrize("name", SETTINGS)
def test_pytorchs_settings_change_nothing(folder, acts, name):
    stimuli = acts.stimuli.select(acts.stimuli.of_concepts("care", "loyalty"))
    with SETTINGS[name]():
        found = list(everything(folder, stimuli))
    same(found, everything(folder, stimuli), 0)


def test_every_public_function_that_computes_is_guarded():
    guard = numerics.in_full_precision(print).__code__
    harmless = {"noise", "edit", "dialogue_for", "text_config", "require_comparable"}
    for module in (mg, mg.steering, mg.rewards):
        for name in set(module.__all__) - harmless:
            function = getattr(module, name)
            signature = str(inspect.signature(function)) if inspect.isfunction(function) else ""
            if any(kind in signature for kind in ("Directions", "Activations", "Vectors", "Tensor", "Model")):
                assert function.__code__ is guard, name


def test_settings_come_back_only_when_the_last_thread_has_finished():
    started, first_is_done = threading.Event(), threading.Event()

    @numerics.in_full_precision
    def second():
        started.set()
        first_is_done.wait(30)
        return torch.get_default_dtype()

    with SETTINGS["float64"](), ThreadPoolExecutor(1) as pool:
        waiting = numerics.in_full_precision(lambda: (pool.submit(second), started.wait(30))[0])()
        first_is_done.set()
        assert waiting.result() == torch.float32


def test_other_models_keep_transformers_own_attention(model):
    theirs, seen = ALL_ATTENTION_FUNCTIONS["sdpa"], []
    mg.steering.score(model, TABLE, mg.edit(lambda stream: seen.append(ALL_ATTENTION_FUNCTIONS["sdpa"]), [1]))
    assert set(seen) == {theirs}


# Ctrl-C


def state(model):
    info = info_of(model)
    parts = [*model.modules(), *info.kind.root.modules()]
    weights = [(id(weight), weight.dtype, weight.requires_grad) for weight in info.kind.root.parameters()]
    modules = [(vars(part).get("forward"), part.training, len(part._forward_hooks)) for part in parts]
    attends = getattr(info.kind.architecture, "_attn_implementation", None), model.cfg.dtype
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    ours = info.batch, info.kind.watcher.is_resting, info.kind.watcher._lock._is_owned(), len(undo._log.steps)
    return weights, modules, attends, modes, ours, tiny.hook_count(model)


def interrupted(work, at=None):
    """Raise KeyboardInterrupt at the nth line that mfgeom or a hook point runs. Returns every such line."""
    lines = []

    def trace(frame, event, value):
        if not any(part in frame.f_code.co_filename for part in ("/mfgeom/", "hook_points", "contextlib")):
            return None
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        if len(lines) - 1 == at:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("function", [mg.steering.slopes, partial(mg.steering.sweep, doses=[1])])
def test_an_interrupt_at_any_line_leaves_the_model_as_it_was(tmp_path, function):
    model = mg.load_model(tiny.save(tmp_path, num_hidden_layers=2), device="cpu", dtype="bfloat16").train()
    work = partial(function, model, DIRS, TABLE[1:2], layers=[0], controls=0)
    expected = work()["effect"]
    with torch.autocast("cpu"):
        before, lines = state(model), interrupted(work)
        changing = ("undo", "numerics", "forward", "precision", "conditions", "watch", "hook_points")
        firsts = {line: at for at, line in reversed(list(enumerate(lines)))}
        lasts = {line: at for at, line in enumerate(lines)}
        moments = {at for own in (firsts, lasts) for (file, _), at in own.items() if file[:-3].endswith(changing)}
        for at in sorted(moments)[function is mg.steering.slopes :: 2]:
            interrupted(work, at)
            assert state(model) == before, lines[at]
    assert len(moments) > 300
    same([work()["effect"]], [expected], 0)


# Trials


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_trial_that_is_cut_short_is_run_again(folder, error, monkeypatch):
    def failing(*_):
        raise error

    model = mg.load_model(folder, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(trials, "_stepwise", failing)
        interrupted(partial(mg.steering.generate, model, "Rain", max_new_tokens=2))
    assert "key-value cache" not in info_of(model).fast_paths
    mg.steering.generate(model, "Rain", max_new_tokens=2)
    assert info_of(model).fast_paths["key-value cache"]


def off_by_a_tenth(function):
    return lambda *args, **kwargs: 1.1 * function(*args, **kwargs)


def one_short(update):
    return lambda self, keys, values, *args, **kwargs: update(self, 0.5 * keys, values, *args, **kwargs)


FAULTS = {
    "quick kernels": (kernels, "_linear", off_by_a_tenth),
    "packed weights": (kernels, "_packed_linear", off_by_a_tenth),
    "shared positions, with gradients": (sharing, "input_gradient", off_by_a_tenth),
    "key-value cache": (cache._RoomyLayer, "update", one_short),
    "shared openings": (cache._SharedLayer, "update", one_short),
    "fused attention": (attention, "_our_name", lambda _: lambda: "no such attention"),
}


@needs_bridge
@pytest.mark.parametrize("path", FAULTS)
def test_a_faulty_path_is_dropped_logged_and_listed(folder, model, path, monkeypatch, caplog):
    expected, (owner, name, spoil) = list(every_pass(model)), FAULTS[path]
    monkeypatch.setattr("mfgeom.core.matmul.onednn_is_quicker", lambda: True)
    monkeypatch.setattr("mfgeom.engine.loop.TOKENS_WORTH_PACKING", 1)
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with caplog.at_level(logging.WARNING, "mfgeom"):
        same(every_pass(mg.load_model(folder, device="cpu")), expected)
        listed = mg.check_model(folder).set_index("check")["detail"]["fast paths"]
    assert f"without the fast path {path!r}" in caplog.text and path in listed.partition("Dropped")[2]


def test_fast_false_takes_the_plain_path(folder, model, monkeypatch):
    expected, modes, prepare = list(every_pass(model)), set(), forward.Pass._prepare

    def spy(run):
        modes.add((run.mode, run.first_block, run.prefix))
        prepare(run)

    monkeypatch.setattr(forward.Pass, "_prepare", spy)
    plain = mg.load_model(folder, device="cpu", fast=False)
    same(every_pass(plain), expected)
    mg.capture(plain, tiny.TEXTS, mg.HookConfig(pooling="last"))
    assert modes == {(forward.Mode(), 0, None), (forward.Mode(gradients=True), 0, None)}
    assert not info_of(plain).fast_paths


# Changed weights


def revision(model):
    return mg.capture(model, "Rain").provenance.revision


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach()[7, 3].neg_(),
        lambda weight: weight.data[777].neg_(),
        lambda weight: weight.data[:, 9].neg_(),
        lambda weight: setattr(weight, "data", -weight.data),
    ],
)
def test_weights_changed_in_place_get_a_new_revision_until_they_change_back(folder, change):
    model = mg.load_model(folder, device="cpu")
    weight, before = next(weight for weight in model.parameters() if len(weight) == 1200), revision(model)
    change(weight)
    assert revision(model) != before
    change(weight)
    assert revision(model) == before == revision(copy.deepcopy(model))


@needs_bridge
def test_training_the_model_that_was_passed_in_changes_the_revision(folder, dirs):
    module = tiny.plain(folder)
    model = mg.load_model(module, tokenizer=tiny.tokenizer())
    mg.steering.slopes(model, dirs, mg.data.prompts()[:3], controls=0)
    module(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(module.parameters(), 1e-3).step()
    with pytest.raises(mg.MfgeomError, match="made for another model"):
        mg.steering.slopes(model, dirs, mg.data.prompts()[:3], controls=0)


def test_a_huge_text_is_refused_before_it_is_tokenized(model, monkeypatch):
    mg.steering.score(model, TABLE)
    monkeypatch.setattr(type(info_of(model).tokenizer()), "__call__", lambda *_, **__: pytest.fail("it was tokenized"))
    huge = "rain " * 2_000_000
    for call in (partial(mg.capture, model, huge), partial(mg.steering.score, model, TABLE.assign(continuation=huge))):
        with pytest.raises(mg.MfgeomError, match="characters in one text is over the limit"):
            call()
