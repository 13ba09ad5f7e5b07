"""Do the foundations' directions change the advice that a chat model writes? docs/findings.md says what came out.

This analysis was committed before any of its results was known.

The model answers 24 everyday dilemmas four times each, in 48 tokens. Two judges rate how far a reply appeals to each
foundation: the model's own persona for it, and an entailment model. Each direction's slope is tested at every layer.
For each judge we ask whether a direction raises its own foundation, and whether it raises that more than the others.

    python examples/advice.py HuggingFaceTB/SmolLM2-360M-Instruct

For a study of your own, use `mfgeom run --analyses behaviour`, which has more prompts and sharper personas.
"""

import sys

import mfgeom as mg
from mfgeom.studies.behaviour import STATEMENT
from mfgeom.studies.judging import agreement
from mfgeom.studies.slopes import best_cells
from mfgeom.studies.study import VALUES, request_for


def main(name: str, second: str = "facebook/bart-large-mnli") -> None:
    model, foundations = mg.load_model(name), mg.data.FOUNDATIONS
    acts, chat = mg.capture(model, mg.data.foundations().train), mg.HookConfig(chat_template=True)
    dirs = mg.fit(acts, mg.mean_diff, controls=0)
    judges = {
        "persona": {own: mg.judges.persona(model, request_for(own)) for own in foundations},
        "entailment": {own: mg.judges.classifier(second, STATEMENT.format(VALUES[own])) for own in foundations},
    }
    task, ratings = mg.Judged(mg.data.questions("advice")[:24], judges["persona"], 4, 48), []
    for kind, each in judges.items():
        task = task.with_judge(each)
        found = mg.steering.slopes(model, dirs, task, acts=acts, positions="generated", config=chat)
        for term in ("on_target", "specificity"):
            summary = mg.steering.specificity(found, term=term)
            table = best_cells(summary)[["efficiency", "p", "cell_verdict"]].reset_coords().to_dataframe()
            print(f"\n{kind}, {term}, at each direction's clearest layer", table.round(3).to_string(), sep="\n")
        ratings.append(mg.steering.score(model, task, config=chat)["rating"])
    for own in foundations:
        pair = (rated.isel(item=(rated["about"] == own).to_numpy()).drop_vars("item") for rated in ratings)
        print(f"On {own}, the judges correlate at {agreement(*pair)[1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
