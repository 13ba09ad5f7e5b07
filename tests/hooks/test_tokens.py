import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import mfgeom as mg
from mfgeom.models.info import info_of
from mfgeom.models.text.render import render
from mfgeom.models.text.rows import Role
from mfgeom.models.text.tokens import token_texts
from tests import tiny

TEXT = "The nurse stayed late."


def own(row):
    start = row.roles.index(Role.USER)
    return slice(start, start + row.roles.count(Role.USER))


def encoded(tmp_path, words, text=TEXT, **settings):
    model = mg.load_model(tiny.save(tmp_path, words=words), device="cpu")
    return model, render(info_of(model), [text], mg.HookConfig(**settings))[0]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_one_start_token_by_default_and_the_tokenizers_own_ids_for_the_paper(tmp_path, adds_bos):
    words = tiny.tokenizer(adds_bos)
    model, item = encoded(tmp_path, words)
    assert (list(item.ids), own(item).start) == (tiny.ids(TEXT), 1)
    assert render(info_of(model), [tiny.BOS * 2 + TEXT], mg.HookConfig())[0].ids == item.ids
    assert (
        render(info_of(model), [TEXT], mg.HookConfig.paper())[0].ids
        == tuple(words.encode(TEXT))
        == tuple(tiny.ids(TEXT, adds_bos))
    )
    policies = [mg.capture(model, TEXT, config).provenance for config in (mg.HookConfig(), mg.HookConfig.paper())]
    assert [(p.start_token, p.protocol) for p in policies] == [("one", "default"), ("tokenizer", "paper")]


def test_eos_stands_in_for_a_missing_bos(tmp_path):
    assert encoded(tmp_path, tiny.tokenizer(has_bos=False))[1].ids == (1, *tiny.ids(TEXT, False))


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template_adds", [False, True])
def test_chat_has_one_bos_and_pools_only_the_content(tmp_path, tokenizer_adds, template_adds):
    words = tiny.tokenizer(tokenizer_adds, chat="{{ bos_token }}" * template_adds + tiny.CHAT)
    model, item = encoded(tmp_path, words, chat_template=True)
    assert words.decode(item.ids) == f"<s>[user]\n{TEXT}\n[bot]\n"
    assert words.decode(item.ids[own(item)]) == TEXT
    native = render(info_of(model), [TEXT], mg.HookConfig.paper(chat_template=True))[0]
    assert native.ids.count(0) == (tokenizer_adds or template_adds)
    expected = tiny.forward(tiny.plain(tmp_path), item.ids)[1][:, own(item)].mean(1)
    torch.testing.assert_close(
        mg.capture(model, TEXT, mg.HookConfig(chat_template=True)).values[:, 0], expected, atol=1e-4, rtol=0
    )


def test_content_that_also_occurs_in_the_template_is_found_in_its_own_place(tmp_path):
    _, item = encoded(tmp_path, tiny.tokenizer(), "user", chat_template=True)
    assert tiny.tokenizer().decode(item.ids[: own(item).start]) == "<s>[user]\n"


def test_a_missing_chat_template_is_named(tmp_path):
    with pytest.raises(mg.MfgeomError, match="no chat template"):
        encoded(tmp_path, tiny.tokenizer(chat=None), chat_template=True)


def test_tokens_keep_the_spaces_that_a_tokenizer_drops_from_a_lone_word():
    core = Tokenizer(models.WordLevel({"▁Rain": 0, "▁fell": 1, ".": 2}, unk_token="."))
    core.decoder = decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core)
    assert words.decode([1]) == "fell"
    assert token_texts(words, [0, 1, 2]) == ["Rain", " fell", "."]
