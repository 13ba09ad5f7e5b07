"""One sentence for a report whose verdicts seem to disagree, because they answer different questions."""

import re
from collections.abc import Sequence

from mfgeom.studies.section import Section

REASONS = [
    (
        "slopes",
        "geometry",
        "a probe must classify each text alone, which is harder than tipping a choice between two answers",
    ),
    ("geometry", "slopes", "a concept can be readable from the activations without the model using that direction"),
    (
        "slopes",
        "causal",
        "the exact check uses only half of the items and far fewer controls, so it can miss a real effect",
    ),
    ("slopes", "judgement", "a direction can raise its concept's words without changing the model's decisions"),
    ("slopes", "behaviour", "a direction can tip a choice between fixed answers without clearly changing free replies"),
]
"""An analysis that says yes, one that does not, and why both can be right."""


def reconciled(sections: Sequence[Section]) -> str:
    # A section's first verdict answers its main question, except that `judgement` checks the task first.
    main = {own.name: own.headlines[: 1 + (own.name == "judgement")][-1] for own in sections if own.headlines}
    says_yes = {name: "yes" in re.findall(r"(?:^|[;.] )(\w+)", row.verdict.lower()) for name, row in main.items()}
    reasons = [reason for yes, no, reason in REASONS if says_yes.get(yes) and says_yes.get(no) is False]
    return f"These verdicts do not contradict each other: {'; and '.join(reasons)}." if reasons else ""
