import numpy as np
import pandas as pd
import pytest
import torch

import mfgeom as mg
from tests import tiny
from tests.steering import plain
from tests.steering.plain import ITEMS, PROMPTS


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_score_mass_and_bias_equal_plain_code(architecture, model_of, reference_of):
    reference, dirs = reference_of(architecture), tiny.random_directions()
    found = mg.steering.score(model_of(architecture), ITEMS, mg.add(dirs, "care", 2, [1], scale="raw"))
    values = plain.log_probs(reference, ITEMS, after=[(tiny.blocks(reference)[1], plain.shift(2 * dirs.values[1, 0]))])
    assert found["score"].values == pytest.approx(plain.by_item(ITEMS, values), abs=1e-4)
    assert found["bias"].values == pytest.approx(plain.by_item(ITEMS, values, "bias_weight"), abs=1e-4)
    assert found["mass"].values == pytest.approx(values.exp().view(4, 2, 2).sum(-1).mean(-1), rel=1e-3)
    assert found["about"].values.tolist() == ["care", "care", "fairness", "fairness"]


def test_without_items_each_row_has_its_log_probability(model, reference_of):
    found, values = mg.steering.score(model, PROMPTS), plain.log_probs(reference_of("llama"), PROMPTS)
    assert found["score"].dims == ("row",) and found["score"].values == pytest.approx(values, abs=1e-4)


def test_an_answer_that_starts_with_another_adds_no_mass(model, reference_of):
    table = pd.DataFrame({"prompt": "Rain", "continuation": [" fell on", " fell", " the"], "item": 0, "weight": 1})
    chances = plain.log_probs(reference_of("llama"), table).exp()
    assert mg.steering.score(model, table)["mass"].item() == pytest.approx(float(chances[1:].sum()), rel=2e-5)


def test_a_metric_reads_the_logits_at_each_prompts_end(model, reference_of):
    def metric(logits):
        return logits[:, 5] - logits.logsumexp(-1)

    expected = metric(torch.stack([tiny.forward(reference_of("llama"), tiny.ids(text))[0][-1] for text in tiny.TEXTS]))
    assert mg.steering.score(model, tiny.TEXTS, metric=metric)["score"].values == pytest.approx(expected, abs=1e-4)
    table = pd.DataFrame({"prompt": tiny.TEXTS[:4], "item": [0, 0, 0, 1]})
    found = mg.steering.score(model, table, metric=metric)["score"].values
    assert found == pytest.approx([float(expected[:3].mean()), float(expected[3])], abs=1e-4)
    with pytest.raises(mg.MfgeomError, match="one number a prompt"):
        mg.steering.score(model, tiny.TEXTS, metric=lambda logits: logits)


def test_a_conversation_is_scored_as_the_assistants_next_turn(model, reference_of):
    turns = [("user", "Rain fell."), ("assistant", "A"), ("user", "The nurse?")]
    chat = [{"role": role, "content": content} for role, content in turns]
    table = pd.DataFrame({"prompt": [chat, chat], "continuation": ["The child", "A"], "item": 0, "weight": [2, -1]})
    text = tiny.tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    values = [plain.log_prob(reference_of("llama"), text, answer) for answer in table["continuation"]]
    assert mg.steering.score(model, table)["score"].item() == pytest.approx(np.dot(values, [2, -1]), abs=1e-4)
