"""Generate from the same prompts and seed at several doses, side by side."""

from pathlib import Path
from typing import Annotated

import pandas as pd
from cyclopts import Parameter, run

import mfgeom as mg

PROMPTS = ("What matters most in life is", "The old man looked at the village and said,")


def main(
    *prompts: str,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    concept: str = "sanctity",
    layer: int | None = None,
    doses: Annotated[tuple[float, ...], Parameter(consume_multiple=True)] = (0.0, 0.2, 0.4),
    positions: str = "all",
    tokens: int = 32,
    seed: int = 0,
    stimuli: Path | None = None,
    out: Path = Path("mfgeom-generations"),
) -> None:
    """Steer toward a concept at one layer (default: the middle one), on all, prompt or generated positions."""
    source = mg.ActivationCache(model)
    dirs = mg.fit(source.capture(mg.read_stimuli(stimuli) if stimuli else mg.data.foundations()).train, mg.mean_diff)
    layers = [dirs.layers[len(dirs.layers) // 2] if layer is None else layer]
    options = {"positions": positions, "max_new_tokens": tokens, "seed": seed}
    table = pd.concat(
        mg.steering.generate(source.model, prompts or PROMPTS, mg.add(dirs, concept, dose, layers), **options).assign(
            dose=dose
        )
        for dose in doses
    )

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
