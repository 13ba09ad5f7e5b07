"""Generate from the same prompts and random numbers at several doses, side by side."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, run

import mfgeom as mg
from mfgeom.cli.options import SEVERAL, SIGNED, Columns
from mfgeom.cli.scripts import Inputs
from mfgeom.core.text.conversations import texts_of

PROMPTS = ("What matters most in life is", "The old man looked at the village and said,")


@Parameter(name="*", group="Columns of the stimuli, when their names are not the usual ones")
@dataclass
class StimulusColumns(Columns):
    concept: Annotated[str | None, Parameter(name="--concept-column")] = None
    """The column that names each row's concept."""


def main(
    *texts: str,
    concept: str | None = None,
    layer: int | None = None,
    doses: Annotated[tuple[float, ...], SEVERAL] = (0.0, 0.2, 0.4),
    edit_positions: Annotated[str, SIGNED] = "all",
    tokens: int = 32,
    seed: int = 0,
    out: Path = Path("mfgeom-generations"),
    inputs: Inputs | None = None,
    columns: StimulusColumns | None = None,
) -> None:
    """Continue these texts, steered toward a concept (default: the last) at one layer (default: the middle one)."""
    inputs = inputs or Inputs()
    model, acts = inputs.load(columns and Columns(**asdict(columns)))
    dirs = mg.fit(acts.train, mg.mean_diff, controls=0)
    layer = dirs.layers[len(dirs.layers) // 2] if layer is None else layer
    conditions = {dose: mg.add(dirs, concept or dirs.concepts[-1], dose, [layer]) for dose in doses}
    asked = texts or (PROMPTS if inputs.prompts is None else list(dict.fromkeys(texts_of(inputs.task(), "prompt"))))
    options = {"positions": edit_positions, "max_new_tokens": tokens, "seed": seed}
    table = mg.steering.generate(model, asked, conditions=conditions, **options).rename(columns={"condition": "dose"})

    for prompt, rows in table.groupby("prompt", sort=False):
        print(f"\n{prompt}")
        for row in rows.itertuples():
            print(
                f"  dose {row.dose:<5g} repetition {row.repetition:.2f}  perplexity {row.perplexity:6.1f}  {row.text!r}"
            )
    mg.export_csv(table.drop(columns="token_ids"), out / "generations.csv")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
