"""A hook that mfgeom does not know gives what it gives on each text alone in plain Transformers."""

from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mfgeom as mg
from mfgeom.models.info import is_legacy
from tests import tiny

DIRS = tiny.random_directions(["care"])
VECTOR = 3 * DIRS.values[1, 0]
POINT = "blocks.1.hook_resid_post"
WORDS = ["The nurse", "stayed late", "to count", "the boxes", "on the top shelf", "of the harvest", "and"]
ENDINGS = [" nurse", " boxes", " the boxes", " the boxes on the shelf"]
needs_bridge = pytest.mark.skipif(is_legacy(), reason="HookedTransformer has no Transformers modules")


def at_the_end(stream):
    stream[:, -1] += VECTOR.to(stream.dtype)
    return stream


def in_the_first_row(stream):
    return torch.cat([stream[:1] + VECTOR.to(stream.dtype), stream[1:]])


def along_a_gradient(stream):
    with torch.enable_grad():
        probed = stream.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(probed.mean(1).square().sum(), probed)
    return stream + gradient


RAW = {
    "last token": at_the_end,
    "first row": in_the_first_row,
    "later tokens": lambda stream: stream - 0.5 * stream.mean(1, keepdim=True),
    "length": lambda stream: stream * (1 + 1 / stream.shape[1]),
    "gradient": along_a_gradient,
}
OURS = {
    "add": (mg.add(DIRS, "care", 3, [1], scale="raw"), lambda stream: stream + VECTOR.to(stream.dtype)),
    "edit": (mg.edit(torch.tanh, [1]), torch.tanh),
}


def hooks_for(name):
    """For mfgeom; and for plain Transformers, where only a prompt's pass holds the start token."""
    if name in RAW:
        return [(POINT, lambda stream, hook: RAW[name](stream))], RAW[name]
    hooks, change = OURS[name]
    return hooks, lambda stream: change(stream) if stream.shape[1] == 1 else tiny.sparing_start(change)(stream)


@contextmanager
def changed(reference, changes):
    with ExitStack() as stack:
        for layer, change in changes:
            block = tiny.blocks(reference)[layer]
            stack.enter_context(block.register_forward_hook(lambda _, __, output, change=change: change(output)))
        yield


def plain_score(reference, prompt, ending, changes):
    head, tail = tiny.ids(prompt), tiny.ids(ending, False)
    with changed(reference, changes):
        logits = reference(torch.tensor([head + tail[:-1]])).logits[0, len(head) - 1 :]
    return logits.log_softmax(-1)[range(len(tail)), tail].sum()


@pytest.fixture(scope="module")
def pair(folder_of):
    """A model, and its weights in plain Transformers: as they are, and widened as for scores."""

    @cache
    def call(architecture, dtype):
        folder, kind = folder_of(architecture), getattr(torch, dtype)
        plain = [tiny.plain(folder, dtype=kind).requires_grad_(False) for _ in range(2)]
        return mg.load_model(folder, device="cpu", dtype=dtype), plain[0], plain[1].float()

    return call


texts = st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join), min_size=1, max_size=7)


@settings(max_examples=40)
@given(
    texts,
    st.sampled_from(["", f"{tiny.TEXTS[2]} {tiny.TEXTS[4]} "]),
    st.sampled_from([1, 30, 2048]),
    st.sampled_from(["llama", "gpt2", "neox"]),
    st.sampled_from(["float32"] if is_legacy() else ["float32", "bfloat16"]),
    st.sampled_from([*RAW, *OURS]),
    st.booleans(),
)
def test_every_function_equals_a_plain_forward_on_one_row(pair, ends, opening, tokens, architecture, dtype, name, fast):
    (model, same, widened), (hooks, change) = pair(architecture, dtype), hooks_for(name)
    prompts, config = [opening + end for end in ends], mg.HookConfig(batch_tokens=tokens, fast=fast)
    rows = [(prompt, ENDINGS[(n + k) % 4]) for n, prompt in enumerate(dict.fromkeys(prompts)) for k in range(3)]
    table = pd.DataFrame(rows, columns=["prompt", "continuation"])
    options = {"layers": [0], "scale": "raw", "controls": 0, "config": config}

    def scores(dose):
        added = tiny.sparing_start(lambda stream: stream + dose * DIRS.values[0, 0])
        return torch.stack([plain_score(widened, *row, [(0, added), (1, change)]) for row in rows])

    with model.hooks(fwd_hooks=hooks):
        captured = mg.capture(model, prompts, config, [2], positions=1).values[0]
        swept = mg.steering.sweep(model, DIRS, table, doses=[2], **options)["effect"].values.ravel()
        sloped = mg.steering.slopes(model, DIRS, table, **options)["effect"].values.ravel()
    scored = mg.steering.score(model, table, hooks, config=config)["score"].values
    streams = torch.stack([tiny.forward(same, tiny.ids(prompt), {1: change})[1][2, 1] for prompt in prompts]).float()
    assert (captured - streams).norm() < (1e-4 if dtype == "float32" else 0.05) * streams.norm()
    np.testing.assert_allclose(scored, scores(0), atol=1e-3)
    np.testing.assert_allclose(swept, scores(2) - scores(0), atol=1e-3)
    np.testing.assert_allclose(sloped, torch.autograd.functional.jacobian(scores, torch.zeros(())), atol=2e-3)
    if dtype == "float32":
        replies = mg.steering.generate(model, prompts, hooks, max_new_tokens=3, temperature=0, config=config)
        for prompt, reply in zip(prompts, replies["token_ids"], strict=True):
            with changed(same, [(1, change)]):
                ids = torch.tensor([tiny.ids(prompt)])
                expected = same.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
            assert reply == [token for token in expected[0, ids.shape[1] :].tolist() if token != 1]


def test_what_a_hook_sees(model):
    """The table in docs/positions.md."""
    seen, prompts = [], [tiny.TEXTS[1], tiny.TEXTS[0], tiny.TEXTS[1]]
    hooks, (short, long, _) = [(POINT, lambda x, hook: seen.append(x.shape[:2]))], map(len, map(tiny.ids, prompts))
    table = pd.DataFrame({"prompt": prompts[:1] * 3 + prompts[1:2], "continuation": ENDINGS[:3] + ENDINGS[:1]})

    def lengths(work, attached=()):
        seen.clear()
        with model.hooks(fwd_hooks=list(attached)):
            work()
        assert {rows for rows, _ in seen} == {1}
        return [length for _, length in seen]

    assert lengths(partial(mg.capture, model, prompts, positions=1), hooks) == [short, long, short]
    assert lengths(partial(mg.steering.score, model, table, hooks)) == [short, short + 1, long]
    sweep = partial(mg.steering.sweep, model, DIRS, table[2:], layers=[2], doses=[1, 2], controls=0)
    assert lengths(sweep, hooks) == [short + 1] * 3 + [long] * 3
    generate = partial(mg.steering.generate, model, prompts[:2], hooks, max_new_tokens=3, temperature=0)
    assert lengths(generate) == [short, 1, 1, long, 1, 1]


def test_our_own_conditions_stay_in_one_batch_beside_an_unknown_one(model):
    sizes = []
    counting = mg.edit(lambda stream: sizes.append(len(stream)), [1])
    conditions = {"ours": counting, "theirs": hooks_for("length")[0]}
    mg.steering.generate(model, tiny.TEXTS, conditions=conditions, max_new_tokens=1)
    assert sizes == [len(tiny.TEXTS)]


TABLE = pd.DataFrame({"prompt": tiny.TEXTS, "continuation": " the boxes"})


def by_hand(model, prompt, dose=0.0):
    ids, added = tiny.ids(prompt + " the boxes"), tiny.sparing_start(lambda x: x + dose * DIRS.values[0, 0])
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", lambda stream, hook: added(stream))]):
        return model(torch.tensor([ids[:-1]]))[0, -2:].log_softmax(-1)[[0, 1], ids[-2:]].sum()


def last_doubled(values):
    return torch.cat([values[:, :-1], 2 * values[:, -1:]], 1)


def replacing(module):
    module = getattr(module, "original_component", module)
    usual = module.forward
    module.forward = lambda *args, **kwargs: last_doubled(usual(*args, **kwargs))


WAYS = {
    "logits": lambda m: m.add_hook("unembed.hook_out", lambda x, hook: last_doubled(x)),
    "final norm": lambda m: m.add_hook("unembed.hook_in", lambda x, hook: last_doubled(x)),
    "backward": lambda m: m.add_hook("blocks.2.hook_mlp_out", lambda g, hook: (last_doubled(g),), dir="bwd"),
    "backward below": lambda m: m.add_hook("blocks.0.hook_resid_post", lambda g, hook: (2 * g,), dir="bwd"),
    "pattern": lambda m: m.add_hook("blocks.1.attn.hook_pattern", lambda g, hook: (0 * g,), dir="bwd"),
    "torch": lambda m: m.blocks[1].mlp.register_forward_hook(lambda _, __, x: last_doubled(x)),
    "torch, no_grad": lambda m: m.blocks[1].mlp.register_forward_hook(
        torch.no_grad()(lambda _, __, x: last_doubled(x))
    ),
    "torch before": lambda m: m.blocks[1].mlp.register_forward_pre_hook(lambda _, args: last_doubled(args[0])),
    "torch on a point": lambda m: m.hook_dict[POINT].register_forward_hook(lambda _, __, x: last_doubled(x)),
    "torch backward": lambda m: m.blocks[1].mlp.register_full_backward_pre_hook(lambda _, g: (last_doubled(g[0]),)),
    "replaced forward": lambda m: replacing(m.blocks[1].mlp),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_hook_a_model_is_obeyed(folder, way):
    model, zero = mg.load_model(folder, device="cpu"), torch.zeros((), requires_grad=True)
    slopes = partial(mg.steering.slopes, model, DIRS, TABLE, layers=[0], scale="raw", controls=0)
    unhooked = slopes()
    WAYS[way](model)
    found, scores = slopes(), [by_hand(model, prompt, zero) for prompt in tiny.TEXTS]
    np.testing.assert_allclose(found["baseline"], torch.stack(scores).detach(), atol=1e-4)
    expected = [torch.autograd.grad(score, zero)[0] for score in scores]
    np.testing.assert_allclose(found["effect"].values.ravel(), expected, atol=1e-4)
    assert abs(found["effect"] - unhooked["effect"]).max() > 1e-3 or way == "backward below"


def test_a_hook_may_call_the_unembedding(model):
    guesses = []
    lens = [(POINT, lambda stream, hook: guesses.append(model.unembed(model.ln_final(stream)).shape[1]))]
    found = mg.steering.score(model, TABLE, lens)["score"]
    np.testing.assert_allclose(found, mg.steering.score(model, TABLE)["score"], atol=1e-4)
    assert guesses == [len(tiny.ids(text)) + 1 for text in tiny.TEXTS]


def test_confirming_readers_is_refused_under_an_unknown_hook(model):
    with model.hooks(fwd_hooks=hooks_for("length")[0]), pytest.raises(mg.MfgeomError, match="twice in one batch"):
        mg.steering.readers(model, DIRS, TABLE, 1, controls=0, confirm=1)


@pytest.mark.parametrize("path", ["", "model.embed_tokens", "model.layers.1.self_attn.v_proj", "model.layers.1.mlp"])
@pytest.mark.parametrize("replaces", [False, True])
def test_no_hook_is_carried_into_load_model(folder, model, path, replaces):
    module, calls = tiny.plain(folder), []
    part = module.get_submodule(path)
    if replaces:
        part.forward = lambda *args, usual=part.forward, **kwargs: calls.append(1) or usual(*args, **kwargs)
    else:
        part.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match=f"Your hooks on {path or 'the model itself'} stay with your model"):
        loaded = mg.load_model(module, tokenizer=tiny.tokenizer())
    torch.testing.assert_close(mg.capture(loaded, tiny.TEXTS).values, mg.capture(model, tiny.TEXTS).values)
    assert not calls
    module(torch.tensor([[0, 5]]))
    assert calls == [1]


@pytest.mark.parametrize("how", ["forward", "in place", "blocks", "the result", "the result's forward"])
def test_a_compiled_model_is_scored_as_it_is_uncompiled(folder, model, how):
    module, compiled = tiny.plain(folder), partial(torch.compile, backend=lambda *_: pytest.fail("it was compiled"))
    if how == "forward":
        module.forward = compiled(module.forward)
    elif how == "in place":
        module.model.layers[1].compile(backend="eager")
    elif how == "blocks":
        module.model.layers[1] = compiled(module.model.layers[1])
    loaded = mg.load_model(module, tokenizer=tiny.tokenizer())
    if how == "the result":
        loaded = compiled(loaded)
    elif how == "the result's forward":
        loaded.forward = compiled(loaded.forward)
    found, expected = (mg.steering.score(own, TABLE, OURS["add"][0])["score"] for own in (loaded, model))
    np.testing.assert_allclose(found, expected, atol=1e-4)
