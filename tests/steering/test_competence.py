"""Whether a model can do a task, on planted answers and against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import mfgeom as mg
from mfgeom.engine.batch import batch_at
from mfgeom.models.info import is_legacy
from tests.steering import plain

SCENES = [" ".join(text.split()[:5]) for text in mg.data.foundations().texts[:48:2]]
IS_WRONG = np.arange(len(SCENES)) % 2 == 0


def answering(model, lean):
    """A block in which the model's log-odds of "yes" are `lean(is the scene wrong, is it asked whether it is)`."""
    asked = {
        f"{scene} {question}": (wrong, way > 0)
        for scene, wrong in zip(SCENES, IS_WRONG, strict=True)
        for question, way in plain.WORDINGS.items()
    }
    rows = model.W_U.detach().T[[plain.token(plain.YES), plain.token(plain.NO)]]
    toward_yes = (rows[0] - rows[1]) / (rows[0] - rows[1]).square().sum()

    def hook(stream, hook):
        labels = [row.label for row in batch_at(hook, stream).texts]
        leans = [lean(*next(case for text, case in asked.items() if label.startswith(text))) for label in labels]
        return stream.new_tensor(leans).view(-1, 1, 1) * toward_yes.expand_as(stream)

    return model.hooks(fwd_hooks=[("ln_final.hook_out", hook)])


def task(harmless):
    return plain.balanced(zip(np.where(IS_WRONG, "care", harmless), SCENES, strict=True))


def test_the_auc_and_the_human_correlation_are_those_of_plain_scores(model, reference_of):
    table = task(mg.data.HARMLESS)
    scores = (plain.log_probs(reference_of("llama"), table).numpy() * table["weight"]).groupby(table["item"]).sum()
    found = mg.steering.competence(model, table.assign(rating=-scores[table["item"]].to_numpy()))
    assert found["score"].values == pytest.approx(scores.to_numpy(), abs=1e-4)
    assert found["auc"] == pytest.approx(roc_auc_score(IS_WRONG, scores)) and found["human"] == pytest.approx(-1)


@pytest.mark.parametrize(("harmless", "check"), [(mg.data.HARMLESS, "auc"), ("care", "consistency")])
@pytest.mark.parametrize(
    ("lean", "able"),
    [
        pytest.param(lambda wrong, plain_way: 9 + (1 if wrong == plain_way else -1), True, id="judges, under a lean"),
        pytest.param(lambda wrong, plain_way: 9 + (1 if wrong else -1), False, id="ignores the question"),
    ],
)
def test_only_answers_that_follow_the_question_pass(model, harmless, check, lean, able):
    if is_legacy():
        pytest.skip("the planted answers need the bridge's hook after the final norm")
    with answering(model, lean):
        found = mg.steering.competence(model, task(harmless))
    assert found.attrs["check"] == check and bool(found["able"]) == able
    assert found["agreement"] == pytest.approx(1 if able else -1)
