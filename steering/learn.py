"""Learn a steering vector from two system prompts, and score it on new questions beside the system prompt itself."""

from pathlib import Path
from typing import Annotated

from cyclopts import run

import mfgeom as mg
from mfgeom.cli.options import CHAT_MODEL, SEVERAL, SIGNED


def main(
    *,
    toward: str,
    away: str | None = None,
    model: str = CHAT_MODEL,
    kl: float = 2.0,
    layers: Annotated[list[int] | None, SEVERAL] = None,
    edit_positions: Annotated[str, SIGNED] = "all",
    questions: int = 80,
    tokens: int = 24,
    out: Path = Path("mfgeom-learned"),
) -> None:
    """Learn at these layers (default: all but the first) on 60% of the bundled questions, and score on the others."""
    chat, asked = mg.load_model(model, chat_template=True), mg.data.questions()[:questions]
    judge, cut = mg.judges.persona(chat, toward, away), round(0.6 * len(asked))
    vector = mg.steering.learn(chat, mg.Judged(asked[:cut], judge, 6, tokens), kl, layers, edit_positions)
    vector.save(out / "vector.safetensors")

    test = mg.Judged(asked[cut:], judge, 2, tokens)
    hooks = mg.add(vector, "concept", 1.0, positions=edit_positions)
    print(vector, "This judge favours the vector, which was learned from it. `mfgeom steer` takes a second.", sep="\n")
    for name, edit in {"unedited": {}, "vector": {"hooks": hooks}, "system prompt": {"system": toward}}.items():
        found = mg.steering.score(chat, test, **edit)
        rating, divergence, reply = found["score"].mean(), found["kl"].mean(), found["text"][0, 0].item()
        print(f"{name:<13}  rating {rating:+.2f}  KL {divergence:.2f}  {reply!r}")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
