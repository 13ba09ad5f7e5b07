"""Which tokens are read and edited, against plain Transformers forwards of one row."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import mfgeom as mg
from mfgeom.models.info import info_of, is_legacy
from mfgeom.models.text.render import render
from tests import tiny
from tests.tiny import TEXTS

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
THINKING = (
    "{% for m in messages %}[{{ m.role }}]\n"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>\n{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}\n[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n"
    "{% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}"
)
CHANNELS = (
    "{% for m in messages %}[{{ m.role }}{{ '|final' if m.role == 'assistant' }}]\n{{ m.content }}\n[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant{% endif %}"
)
bridge_only = pytest.mark.skipif(is_legacy(), reason="needs the bridge")


def turns(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    said = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}] * (system is not None) + said


def push(positions="all", **options):
    return mg.add(tiny.random_directions(), "care", 8.0, layers=[0], scale="raw", positions=positions, **options)


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


def shown(model, text, continuation=None, room=0, **keys):
    config = mg.HookConfig(**keys)
    row = render(
        info_of(model), mg.Stimuli.from_texts([text]).inputs, config, continuation and [continuation], room=room
    )[0]
    return tuple(
        tiny.tokenizer().decode(part) for part in (row.ids[1 : row.prompt_length], row.ids[row.prompt_length :])
    )


@pytest.fixture(scope="module")
def chat(folder):
    return mg.load_model(folder, device="cpu", chat_template=TEMPLATE)


def by_hand(messages):
    """Token ids and who wrote each, from the pieces between which the tokenizer never merges."""
    ids, owners = [0], ["markup"]
    final = messages[-1]["role"] == "assistant"
    pieces = []
    for message in messages:
        pieces += [(f"[{message['role']}]\n", "markup"), (message["content"], message["role"]), ("\n[end]", "markup")]
    pieces = pieces[:-1] if final else [*pieces, ("[assistant]\n", "markup")]
    text = "".join(piece for piece, _ in pieces)
    owner_of_character = [owner for piece, owner in pieces for _ in piece]
    found = tiny.tokenizer()(text, return_offsets_mapping=True)
    ids += found.input_ids
    owners += [owner_of_character[start] for start, _ in found.offset_mapping]
    prompt = len(ids) - (len(tiny.ids(messages[-1]["content"], False)) if final else 0)
    return ids, np.array(owners), prompt


def chosen_by_hand(positions, owners, prompt):
    place = np.arange(len(owners))
    masks = {
        "all": place > 0,
        "prompt": (place > 0) & (place < prompt),
        "generated": place >= prompt - 1,
        "prompt_end": place == prompt - 1,
        "user": owners == "user",
        "system": owners == "system",
        "response": owners == "assistant",
        "2,-2": (place == 2) | (place == prompt - 2),
        "3:": place >= 3,
        "-4:-1": (place >= prompt - 4) & (place < prompt - 1),
    }
    return torch.from_numpy(masks[positions])


SELECTIONS = st.sampled_from(
    ["all", "prompt", "generated", "prompt_end", "user", "system", "response", "2,-2", "3:", "-4:-1"]
)
SHORT = st.sampled_from(["Rain fell.", "The nurse stayed", "A", "Nobody should"])
CONVERSATIONS = st.lists(st.tuples(SHORT, st.lists(SHORT, min_size=2, max_size=4)), min_size=1, max_size=8)


@settings(max_examples=30)
@given(CONVERSATIONS, SELECTIONS, SELECTIONS, st.integers(1, 600), st.sampled_from(["left", "right"]))
def test_capture_and_edits_equal_a_plain_forward_of_one_row(chat, folder, drawn, read, edited, budget, side):
    chats, reference = [turns(*said, system=system) for system, said in drawn], tiny.plain(folder)
    chat.tokenizer.padding_side = side
    with chat.hooks(fwd_hooks=push(edited)):
        found = mg.capture(
            chat, chats, mg.HookConfig(chat_template=TEMPLATE, clip=False, batch_tokens=budget), positions=read
        )
    chat.tokenizer.padding_side = "right"
    for row, messages in enumerate(chats):
        ids, owners, prompt = by_hand(messages)
        step = 8 * tiny.random_directions().values[0, 0] * chosen_by_hand(edited, owners, prompt)[:, None]
        streams = tiny.forward(reference, ids, {0: lambda stream, step=step: stream + step})[1]
        same(found.values[:, row], streams[:, chosen_by_hand(read, owners, prompt)].mean(1))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_a_long_shared_system_prompt_runs_once(architecture, folder_of, model_of, monkeypatch):
    model, config = (
        model_of(architecture),
        mg.HookConfig(chat_template=TEMPLATE, system=" ".join(TEXTS[:3]), clip=False),
    )
    chats, tokens = [turns(f"{n} and", "Rain" + " fell" * n) for n in range(7)], []
    mg.capture(model, chats, config)
    forward = info_of(model).kind.forward
    monkeypatch.setattr(
        info_of(model).kind, "forward", lambda ids, *rest: tokens.append(tuple(ids.shape)) or forward(ids, *rest)
    )
    found, rows = mg.capture(model, chats, config).values, []
    for row, messages in enumerate(chats):
        ids, owners, _ = by_hand([{"role": "system", "content": config.system}, *messages])
        same(found[:, row], tiny.forward(tiny.plain(folder_of(architecture)), ids)[1][:, owners == "assistant"].mean(1))
        rows.append(list(ids))
    shared = next(place for place, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)
    assert shared > 20 and tokens == [(1, shared), (7, max(map(len, rows)) - shared)]


def test_an_ending_is_the_assistants_turn_and_twins_are_read_where_they_first_differ(chat, folder, tmp_path):
    table = pd.DataFrame(
        {
            "prompt": ["Rain?", "Rain?"],
            "chosen": ["The nurse stayed", "The nurse stayed"],
            "rejected": ["The nurse to", "A"],
        }
    )
    pairs = mg.read_stimuli(table)
    ids, _, prompt = by_hand(turns("Rain?", "The nurse stayed"))
    streams = tiny.forward(tiny.plain(folder), ids)[1]
    same(
        mg.capture(chat, pairs, mg.HookConfig(chat_template=TEMPLATE, clip=False)).values[:, 0],
        streams[:, prompt:].mean(1),
    )
    config = mg.HookConfig(model=str(folder), chat_template=TEMPLATE, positions="first_difference")
    for found in (
        mg.capture(chat, pairs, config),
        *(mg.ActivationCache(config, tmp_path).capture(pairs) for _ in range(2)),
    ):
        same(found.values[:, [0, 2]], streams[:, [-1, prompt]])
        assert found.provenance.positions == "first_difference"


@pytest.mark.parametrize(
    ("template", "options", "opening"),
    [
        (TEMPLATE, {}, "[assistant]\n"),
        (THINKING, {}, "[assistant]\n<think></think>\n"),
        (THINKING, {"enable_thinking": False}, "[assistant]\n<think></think>\n"),
        (CHANNELS, {}, "[assistant|final]\n"),
    ],
)
def test_answers_are_read_and_scored_where_they_really_start(model, template, options, opening):
    keys, expected = {"chat_template": template, "template_options": options}, (f"[user]\nTea?\n[end]{opening}", "Yes")
    assert shown(model, turns("Tea?", "Yes"), **keys) == shown(model, "Tea?", " Yes", **keys) == expected
    assert shown(model, "Tea?", **keys) == (expected[0], "")
    assert shown(model, turns("Tea?", "I say"), " Yes", **keys) == (expected[0] + "I say", " Yes")
    assert shown(model, turns("Tea?", "I say"), room=4, **keys) == (expected[0] + "I say", "")


def test_a_model_may_think_while_it_generates_and_its_thoughts_are_not_its_answer(model):
    assert shown(model, "Tea?", room=4, chat_template=THINKING)[0].endswith("[assistant]\n")
    assert shown(model, "Tea?", room=4, chat_template=THINKING, template_options={"enable_thinking": False})[
        0
    ].endswith("</think>\n")
    assert shown(model, turns("Tea?", "<think>Hm.</think>\nYes"), chat_template=THINKING) == (
        "[user]\nTea?\n[end][assistant]\n<think>Hm.</think>\n",
        "Yes",
    )


@pytest.mark.parametrize(
    "messages", [turns("Tea?"), turns("Tea?", "Yes"), turns("Tea?", "Yes", "Milk?", system="Be brief.")]
)
def test_nothing_is_wrapped_twice(model, messages):
    cue = messages[-1]["role"] == "user"
    text = tiny.tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=cue, chat_template=TEMPLATE
    )
    assert shown(model, text, chat_template=TEMPLATE) == shown(model, messages, chat_template=TEMPLATE)


def test_a_turn_that_the_template_drops_is_refused(model):
    with pytest.raises(mg.MfgeomError, match="drops or rewrites"):
        shown(model, "Tea?", system="Be brief.", chat_template="{{ messages[-1].content }}[assistant]")


def test_a_template_that_prints_the_date_is_reproducible(model):
    dated = "{{ strftime_now('%Y %S') }}[user]{{ messages[0].content }}[assistant]"
    assert shown(model, "Tea?", chat_template=dated)[0].startswith("2024 00")
    assert shown(model, "Tea?", chat_template=dated, template_options={"date": "2001-02-03"})[0].startswith("2001")


@pytest.mark.parametrize("template", [False, TEMPLATE])
@pytest.mark.parametrize(
    ("prompt", "ending"), [("Rain ", "fell"), ("Rain ", " fell"), ("Rain", "  fell "), ("Rain  ", "fell")]
)
def test_spaces_at_the_seam_change_nothing(model, template, prompt, ending):
    assert shown(model, prompt, ending, chat_template=template) == shown(model, "Rain", " fell", chat_template=template)
    assert shown(model, prompt, room=2, chat_template=template) == shown(model, "Rain", room=2, chat_template=template)


def test_prompt_tables_use_the_models_template_unless_chat_is_false(model, chat, dirs):
    table = pd.DataFrame({"concept": "care", "prompt": ["Rain"], "continuation": " fell"})
    plain, wrapped, stem = (
        mg.steering.sweep(own, dirs, rows, controls=0)["baseline"].item()
        for own, rows in ((model, table), (chat, table), (chat, table.assign(chat=False)))
    )
    assert stem == pytest.approx(plain) != pytest.approx(wrapped, abs=0.01)
    assert wrapped == pytest.approx(mg.steering.score(chat, table.assign(prompt=[turns("Rain")]))["score"].item())


def test_a_continuation_is_not_prompt(model, folder):
    table = pd.DataFrame({"prompt": "The nurse", "continuation": [" stayed late to", " stayed"]})
    head, ids = len(tiny.ids("The nurse")), tiny.ids("The nurse stayed late to")
    step = 8 * tiny.random_directions().values[0, 0] * ((torch.arange(len(ids)) - 1) % len(ids) < head - 1)[:, None]
    log_probs = tiny.forward(tiny.plain(folder), ids, {0: lambda stream: stream + step})[0].log_softmax(-1)
    expected = log_probs[range(head - 1, len(ids) - 1), ids[head:]]
    assert mg.steering.score(model, table, push("prompt"))["score"].values == pytest.approx(
        [float(expected.sum()), float(expected[0])], abs=1e-3
    )


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_is_not_text_in_the_users_own_calls(model, side):
    texts, model.tokenizer.padding_side = ["Rain fell", TEXTS[0]], side
    try:
        with model.hooks(fwd_hooks=push(-1) + mg.noise(1.0, [1])):
            alone = model(texts[0])[0]
            part = slice(len(alone)) if side == "right" else slice(-len(alone), None)
            same(model(texts)[0, part], alone)
            same(model.run_with_cache(texts)[0][0, part], alone)
            if side == "right":
                same(model(model.to_tokens(texts))[0, part], alone)
                with pytest.raises(mg.MfgeomError, match="cannot know where each prompt ends"):
                    model(model.to_tokens(texts).clone())
    finally:
        model.tokenizer.padding_side = "right"


@torch.no_grad()
def test_a_call_does_not_depend_on_the_one_before(model):
    tokens = torch.tensor([[0, 5, 6, 7]])
    with model.hooks(fwd_hooks=push(-1)):
        first = model(tokens)
        model(tokens[:, :-1])
        assert torch.equal(model(tokens), first)


@torch.no_grad()
def test_masks_slices_and_indices_agree(model):
    tokens, mask = torch.tensor([[0, 5, 6, 7]]), torch.tensor([False, False, True, True])
    forms = (
        [2, 3],
        mask,
        mask.numpy(),
        mask.tolist(),
        mask[None],
        slice(2, None),
        slice(-2, None),
        "2:4",
        np.array([-2, -1]),
    )
    first, *others = (model.run_with_hooks(tokens, fwd_hooks=push(form)) for form in forms)
    assert all(torch.equal(first, other) for other in others) and not torch.equal(first, model(tokens))
    by_text = mg.capture(
        model, [TEXTS[0]] * 2, positions=torch.tensor([[False, True, False], [False, False, True]])
    ).values
    same(by_text, torch.cat([mg.capture(model, TEXTS[0], positions=index).values for index in (1, 2)], 1))


@pytest.mark.parametrize("positions", [50, -50, "system", "response", "first_difference", slice(40, None)])
def test_positions_that_select_nothing_name_the_text(model, positions):
    with pytest.raises(mg.MfgeomError, match="no token of the text 'Rain fell'"):
        mg.capture(model, ["Rain fell"], positions=positions)
    with (
        pytest.raises(mg.MfgeomError, match="no token of the text 'Rain fell'"),
        model.hooks(fwd_hooks=push(positions)),
    ):
        mg.capture(model, ["Rain fell"])


def test_turns_cannot_be_known_in_the_users_own_calls(model):
    with pytest.raises(mg.MfgeomError, match="which turn"):
        model.run_with_hooks("Rain fell", fwd_hooks=push("user"))


@bridge_only
@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.parametrize("positions", ["prompt", "generated"])
def test_transformers_generate_agrees_under_any_cache_and_search(model, search, positions):
    prompt = torch.tensor([tiny.ids("The nurse stayed late to the nurse stayed")])
    plain = {"num_beams": search.get("num_beams", 1), "use_cache": False}
    with model.hooks(fwd_hooks=push(positions) + mg.noise(1.0, [1], positions=positions)):
        found, expected = (
            model.original_model.generate(prompt, do_sample=False, max_new_tokens=6, pad_token_id=1, **options)
            for options in (search, plain)
        )
        ours = mg.steering.generate(model, "The nurse stayed late to the nurse stayed", temperature=0, max_new_tokens=6)
    assert torch.equal(found, expected)
    assert "num_beams" in search or ours["token_ids"][0] == found[0, prompt.shape[1] :].tolist()


@bridge_only
@torch.no_grad()
def test_a_cache_that_the_user_keeps_remembers_its_own_text(model):
    prompts, step = torch.tensor([[0, 5, 6], [0, 7, 8]]), torch.tensor([[9], [9]])
    with model.hooks(fwd_hooks=mg.noise(1.0, [1])):
        expected = model(torch.cat([prompts, step], 1))[:, -1]
        _, cache = model(prompts, return_type="logits_and_cache", use_cache=True)
        model(prompts.flip(-1))
        cache = copy.deepcopy(cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        same(model(step, past_key_values=cache)[:, -1], expected.flip(0))


@bridge_only
def test_longrope_gives_a_text_the_same_result_in_any_batch(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 4.0, 16.0, 32.0],
    }
    sizes = tiny.ARCHITECTURES["llama"][1] | {"original_max_position_embeddings": 11, "rope_parameters": rope}
    tiny.save(tmp_path, (hf.Phi3Config, sizes))
    model, texts = mg.load_model(tmp_path), [TEXTS[0], TEXTS[2]]
    assert len(tiny.ids(texts[0])) <= 11 < len(tiny.ids(texts[1]))
    expected = torch.stack([tiny.forward(tiny.plain(tmp_path), tiny.ids(text))[1][:, 3] for text in texts], 1)
    same(mg.capture(model, texts, positions=3).values, expected)
    together = mg.steering.generate(model, texts, temperature=0, max_new_tokens=4)["token_ids"].tolist()
    assert together == [
        mg.steering.generate(model, text, temperature=0, max_new_tokens=4, use_cache=False)["token_ids"][0]
        for text in texts
    ]


@pytest.mark.parametrize(
    ("site", "path", "side"),
    [("z", "self_attn.o_proj", 0), ("attn.hook_k", "self_attn.k_proj", 1), ("mlp.hook_post", "mlp.down_proj", 0)],
)
def test_any_hook_point_with_a_vector_a_token_is_a_site(model, folder, site, path, side):
    reference, seen, ids = tiny.plain(folder), [], tiny.ids("Rain fell")
    module = tiny.blocks(reference)[1].get_submodule(path)
    with module.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)[side])):
        clean = tiny.forward(reference, ids)[0].log_softmax(-1)[-2, ids[-1]]
    config = mg.HookConfig(site=site, clip=False)
    same(mg.capture(model, "Rain fell", config, [1]).values[0, 0], seen[0][0, 1:].mean(0))
    dirs = mg.fit(mg.capture(model, mg.data.foundations().test, config, [1]), mg.mean_diff, controls=0)
    change = tiny.sparing_start(lambda stream: stream + 2 * dirs.values[0, 0])
    edit = (
        module.register_forward_hook(lambda _, __, out: change(out))
        if side
        else module.register_forward_pre_hook(lambda _, x: change(x[0]))
    )
    with edit:
        edited = tiny.forward(reference, ids)[0].log_softmax(-1)[-2, ids[-1]]
    table = pd.DataFrame({"concept": "care", "prompt": ["Rain"], "continuation": " fell"})
    found = mg.steering.sweep(model, dirs, table, doses=[2], scale="raw", controls=0)
    assert found["effect"].sel(concept="care").item() == pytest.approx(float(edited - clean), abs=2e-4)
    assert found.attrs["site"] == dirs.provenance.site == {"z": "attn.hook_z"}.get(site, site)


def test_provenance_records_the_site_that_a_hook_name_really_reads(model):
    assert (
        mg.capture(model, "Rain", mg.HookConfig(hook_name="blocks.{layer}.hook_mlp_out")).provenance.site == "mlp_out"
    )
