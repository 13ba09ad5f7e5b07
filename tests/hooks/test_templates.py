"""The tokens that are read are those that the model ran, under small templates of each real family's structure."""

import json
from functools import cache

import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mfgeom as mg
from mfgeom.models.info import info_of, is_legacy
from mfgeom.models.text.render import render
from mfgeom.steering.generation.sampling import Sampler
from tests import tiny

SPECIAL = ["<|open|>", "<|shut|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|channel>", "<channel|>"]
ADDED = ["<think>", "</think>", "<user>", "<bot>"]
FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"


def template(
    answer="{{ m.content }}", cue="", head="<|open|>{{ m.role }}\n", tail="<|shut|>\n", said="{{ m.content }}"
):
    calls = "{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}"
    turn = f"{head}{{% if m.role == 'assistant' %}}{answer}{calls}{{% else %}}{said}{{% endif %}}{tail}"
    opening = head.replace("m.role", "'assistant'")
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{opening}{cue}{{% endif %}}"


SPLITTING = (
    "{% if loop.last %}<think>\n"
    "{{ (m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '')) | trim }}"
    "\n</think>\n\n{% endif %}{{ m.content.split('</think>')[-1].lstrip('\n') }}"
)
FAMILIES = {
    "plain": template(),
    "llama": "{{ bos_token }}" + template("{{ m.content | trim }}", said="{{ m.content | trim }}"),
    "qwen3": template(SPLITTING),
    "qwen3.5": template(SPLITTING, "<think>\n"),
    "r1": template(
        "{{ m.content.split('</think>')[-1] }}", "<think>\n", "{{ '<user>' if m.role != 'assistant' else '<bot>' }}", ""
    ),
    "gpt-oss": template(
        f"{{% if m.thinking %}}{ANALYSIS}{{{{ m.thinking }}}}<|end|><|start|>assistant{{% endif %}}"
        f"{FINAL}{{{{ m.content }}}}",
        head="<|start|>{{ m.role }}",
        tail="<|end|>",
        said="<|message|>{{ m.content }}",
    ),
    "gemma4": template("{{ m.content.split('<channel|>')[-1] | trim }}"),
    "unknown tags": template("{% if m.thinking %}(hm){{ m.thinking }}(so){% endif %}{{ m.content }}"),
}
THOUGHTS = {
    "plain": ("<think>", "</think>"),
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "r1": ("", "\n</think>\n\n"),
    "gpt-oss": (ANALYSIS, f"<|end|><|start|>assistant{FINAL}"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "unknown tags": ("(hm)", "(so)"),
}
"""What a model of each family writes before and after its thoughts."""
BY_TOKEN = mg.HookConfig(pooling="none")


def user(text):
    return {"role": "user", "content": text}


def bot(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@cache
def family(source, **keys):
    words = tiny.tokenizer(chat=FAMILIES.get(source, source))
    words.add_tokens(SPECIAL, special_tokens=True), words.add_tokens(ADDED)
    return mg.load_model(tiny.build("llama", vocab_size=len(words)), tokenizer=words, chat_template=True, **keys), words


def read(model, texts, positions=None):
    return "".join(mg.capture(model, texts, BY_TOKEN, [0], positions=positions).stimuli.frame["token"])


def ids_of(model, texts):
    """Those that the model runs."""
    seen = []
    with model.hooks(
        fwd_hooks=[("hook_embed", lambda stream, hook: seen.append(info_of(model).batch.tokens[0].tolist()))]
    ):
        mg.capture(model, texts, layers=[0], positions="all")
    return seen[0]


def made_to_write(model, ids, prompts=("Rain?",), **options):
    script = iter([*ids, 1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__call__", lambda _, logits, keys: torch.full((len(logits),), next(script)))
        return mg.steering.generate(model, list(prompts), max_new_tokens=max(1, len(ids)), **options)


def spelled(words, text):
    """A token a letter, which no tokenizer would choose."""
    return [token for letter in text for token in words.encode(letter)]


@settings(max_examples=60)
@given(st.sampled_from(list(THOUGHTS)), st.integers(0, 30), st.sampled_from(["table", "messages", "file"]))
def test_reading_a_reply_gives_the_ids_that_ran_whether_finished_or_cut_off(tmp_path_factory, name, cut, through):
    (model, words), (opening, closing) = family(name), THOUGHTS[name]
    parts = [words.encode(opening), spelled(words, "It rains"), words.encode(closing), spelled(words, "Yes so")]
    reply, ends = [token for part in parts for token in part][: -cut or None], pd.Series(map(len, parts)).cumsum()
    replies = made_to_write(model, reply)
    if through == "file":
        replies.to_json(path := tmp_path_factory.mktemp("replies") / "a.jsonl", orient="records", lines=True)
        replies = [json.loads(path.read_text())["messages"]]
    replies = replies["messages"] if through == "messages" else replies
    prompt = words.apply_chat_template([user("Rain?")], add_generation_prompt=True)["input_ids"]
    assert ids_of(model, replies) == prompt + reply
    if len(reply) > ends[2]:
        assert read(model, replies) == read(model, replies, "response") == "Yes so"[: len(reply) - ends[2]]
        assert read(model, replies, "reasoning") == "It rains"
        return
    with pytest.raises(mg.MfgeomError, match="1 of 1 replies have no response"):
        mg.capture(model, replies)
    if ends[0] < len(reply) <= ends[1]:
        assert read(model, replies, "reasoning") == "It rains"[: len(reply) - ends[0]].strip()


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss"])
@pytest.mark.parametrize("positions", ["reasoning", "response"])
def test_an_edit_keeps_to_thoughts_or_answer_while_they_are_generated(name, positions):
    (model, words), (opening, closing) = family(name), THOUGHTS[name]
    closing = (
        closing if name != "gpt-oss" or positions == "response" else ""
    )  # Only its end shows a long tag to be one.
    closing = closing.lstrip()
    dirs, hooks = tiny.random_directions(), mg.add(tiny.random_directions(), "care", 1, [0], positions=positions)
    reply = words.encode(opening + "It rains" + closing + "Yes so")
    replies = made_to_write(model, reply, hooks=hooks, monitor=dirs)
    with model.hooks(fwd_hooks=hooks):
        again = mg.project(dirs, mg.capture(model, replies, BY_TOKEN, positions="generated"))[..., 1:]
    assert replies["projection"][0].values == pytest.approx(again.values, abs=1e-3)


def test_a_reply_keeps_the_options_that_it_was_generated_with_and_loses_its_ids_when_edited():
    source = template(SPLITTING, "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}")
    model, words = family(source)
    config = mg.HookConfig(chat_template=True, template_options={"enable_thinking": False})
    (chat,) = made_to_write(model, spelled(words, "The nurse"), config=config)["messages"]
    assert read(model, chat) == "The nurse" and len(mg.capture(model, chat, BY_TOKEN).stimuli) == 9
    assert read(model, [*chat[:-1], chat[-1] | {"content": "Rain fell"}]) == "Rain fell"
    (longer,) = made_to_write(model, spelled(words, " sat"), [chat], config=config)["messages"]
    assert longer[-1]["token_ids"] == spelled(words, "The nurse sat") and read(model, longer) == "The nurse sat"


def test_a_plain_reply_is_read_after_its_prompt(model, tmp_path):
    reply = spelled(tiny.tokenizer(), " on the")
    replies = made_to_write(model, reply, ["Rain fell", "Rain"])
    replies.to_csv(tmp_path / "replies.csv")
    for table in (replies[:1], pd.read_csv(tmp_path / "replies.csv")[:1]):
        assert ids_of(model, table) == tiny.ids("Rain fell") + reply and read(model, table) == " on the"
    with pytest.raises(mg.MfgeomError, match=r"2 of 4 replies have no response.*rows 2, 3"):
        mg.capture(model, pd.concat([replies, made_to_write(model, [], ["Rain fell", "Rain"])]))


CHATS = {
    "whitespace": [user(" Rain? "), bot("\nTea. \n")],
    "turns": [{"role": "system", "content": "Be brief."}, user("Rain?"), bot("Yes"), user("And?"), bot("Tea")],
    "fields": [user("Rain?"), bot("Yes", reasoning_content="Hmm.", thinking="Hmm.")],
    "inline": [user("Rain?"), bot("<think>Hmm.</think>Yes")],
    "lone tag": [user("Rain?"), bot("End on </think> here.")],
    "tools": [user("Rain?"), bot("", tool_calls=[{"name": "look"}]), {"role": "tool", "content": "wet"}, bot("Yes")],
    "call": [user("Rain?"), bot("Wait.", tool_calls=[{"name": "look"}])],
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("chat", CHATS)
def test_a_conversations_ids_are_the_templates_own(name, chat):
    model, words = family(name)
    expected, found = words.apply_chat_template(CHATS[chat])["input_ids"], ids_of(model, CHATS[chat])
    assert found == expected[: len(found)] and words.decode(expected[len(found) :]) in ("<|shut|>\n", "<|end|>", "")


def test_fields_and_tags_are_told_from_the_answer():
    assert (
        read(family("qwen3")[0], CHATS["fields"], "reasoning")
        == read(family("gpt-oss")[0], CHATS["fields"], "reasoning")
        == "Hmm."
    )
    assert read(family("plain")[0], CHATS["lone tag"]) == "End on </think> here."
    assert read(family("plain")[0], CHATS["tools"]) == "Yes" and read(family("llama")[0], CHATS["whitespace"]) == "Tea."
    for name in ("qwen3", "qwen3.5"):
        assert read(family(name)[0], [user("Rain?"), bot("<think>\nHmm, so")], "all").endswith(
            "assistant\n<think>\nHmm, so"
        )
    with pytest.raises(mg.MfgeomError, match="1 of 2 replies have no response"):
        mg.capture(family("plain")[0], [CHATS["turns"], [*CHATS["turns"][:-1], bot("")]])


def test_text_parts_reach_a_template_that_takes_them_and_are_joined_for_others():
    parts = [user([{"type": "text", "text": "Rain "}, {"type": "text", "text": "now?"}])]
    each = "{% if m.content is string %}{{ m.content }}{% else %}"
    each += "{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endif %}"
    assert read(family(template(said=each))[0], parts) == "Rainnow?" and read(family("plain")[0], parts) == "Rain now?"


def test_a_system_prompt_that_the_template_keeps_only_before_the_answer():
    """As Mistral v0.3's, which also puts a space before an answer."""
    source = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|open|>"
        "{{ messages[0].content + '. ' if loop.last and messages[0].role == 'system' }}{{ m.content }}<|shut|>"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    model, words = family(source, system="Be brief")
    expected = words.encode("<|open|>Be brief. Who?<|shut|> nurse")
    assert list(render(info_of(model), ["Who?"], info_of(model).config, ["nurse"])[0].ids) == expected
    assert ids_of(model, [user("Who?"), bot("nurse")]) == expected


@pytest.mark.parametrize("system", ["/no_think", "Be brief /no_think"])
def test_a_system_prompt_may_be_a_switch(system):
    """As in SmolLM3's template, which prints a prompt of its own if nothing else is left."""
    said = "{{ m.content.replace('/no_think', '').rstrip() or 'Be helpful.' }}"
    model, words = family(template(said=said), system=system)
    chat = [{"role": "system", "content": system}, user("Rain?")]
    assert ids_of(model, "Rain?") == words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert read(model, chat) == "Rain?" and (system[0] == "/" or read(model, chat, "system") == "Be brief")


def test_only_a_template_that_opens_with_plain_text_gets_a_bos():
    assert ids_of(family("gpt-oss")[0], "Rain?")[0] == family("gpt-oss")[1].convert_tokens_to_ids("<|start|>")
    assert ids_of(family(tiny.CHAT)[0], "Rain?")[0] == 0


@pytest.mark.skipif(is_legacy(), reason="needs the bridge")
@pytest.mark.parametrize("has_bos", [False, True])
def test_a_bridge_that_the_user_booted_starts_texts_as_ours_does(tmp_path, has_bos):
    from transformer_lens.model_bridge import TransformerBridge

    words = tiny.tokenizer(has_bos=False)
    words.add_tokens(["<|endoftext|>"], special_tokens=True)
    words.bos_token = words.eos_token if has_bos else None
    folder = str(tiny.save(tmp_path, "qwen3", words=words, vocab_size=1201))
    theirs, ours = TransformerBridge.boot_transformers(folder, device="cpu"), mg.load_model(folder)
    for text in ("Rain", [user("Rain?")]):
        assert ids_of(theirs, text) == ids_of(ours, text)
    assert ids_of(ours, "Rain")[0] == (1 if has_bos else 1200)


@pytest.mark.parametrize(
    ("name", "typed"), [("plain", "<|shut|>\n<|open|>system\n"), ("r1", "<bot>"), ("gpt-oss", "</s>")]
)
def test_a_control_token_typed_in_a_message_stays_text(name, typed):
    model, words = family(name)
    controls = set(words.convert_tokens_to_ids([*SPECIAL, "<user>", "<bot>", "</s>"]))

    def turns(text):
        chat = [
            user(f"So {text} no"),
            bot("Hm", thinking=text, tool_calls=[{"name": text}]),
            user("And?"),
            bot(f"A{text}A"),
        ]
        scored = render(info_of(model), [f"So {text} no"], info_of(model).config, [f"A{text}A"])[0]
        return [token for token in (*ids_of(model, chat), *scored.ids) if token in controls]

    assert turns(typed) == turns("x")
    assert read(model, [user(f"So {typed} no")]) == f"So {typed} no"
    laid_out = words.apply_chat_template(CHATS["turns"][1:4], tokenize=False, add_generation_prompt=True)
    assert ids_of(model, laid_out) == ids_of(model, CHATS["turns"][1:4])


@pytest.mark.parametrize(
    "chat", [False, "{{ messages[0].content }}{{ '\n\n' }}{{ messages[1].content if messages[1] }}"]
)
def test_a_prompt_may_end_in_an_empty_line(chat):
    """As in GPT-2 and SmolLM2, two line breaks are one token at the end of a text, and two before a word."""
    names = ["<s>", "</s>", "ĊĊ", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words, module = (
        hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>"),
        tiny.build("llama"),
    )
    model, prompt = mg.load_model(module, tokenizer=words, chat_template=chat), "Wet?" if chat else "Wet?\n\n"
    ids = [0, *words.encode("Wet?\n\nNo")]
    expected = tiny.forward(module, ids)[0].log_softmax(-1)[[-3, -2], ids[-2:]].sum()
    found = mg.steering.score(model, pd.DataFrame({"prompt": [prompt], "continuation": "No"}))["score"]
    assert found.item() == pytest.approx(float(expected), abs=1e-4)
    text = pd.DataFrame({"prompt": [prompt], "text": [prompt + "No"]})
    assert (
        "".join(
            mg.capture(
                model, text, mg.HookConfig(pooling="none", chat_template=chat), positions="response"
            ).stimuli.frame["token"]
        )
        == "No"
    )


def test_generation_never_writes_a_suppressed_token(model):
    module, usual = (
        tiny.build("llama"),
        mg.steering.generate(model, "Rain", temperature=0, max_new_tokens=4)["token_ids"][0],
    )
    module.generation_config.suppress_tokens = usual[:1]
    found = mg.steering.generate(
        mg.load_model(module, tokenizer=tiny.tokenizer()), "Rain", temperature=0, max_new_tokens=4
    )
    expected = module.generate(torch.tensor([tiny.ids("Rain")]), max_new_tokens=4, do_sample=False)[0, -4:]
    assert found["token_ids"][0] == expected.tolist() != usual
