"""Add each direction at rising doses, and follow its targets, the other targets and the KL."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, run

import mfgeom as mg


def main(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    layers: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    doses: Annotated[tuple[float, ...], Parameter(consume_multiple=True)] = (0.1, 0.05, 0.2, 0.4),
    controls: int = 20,
    stimuli: Path | None = None,
    prompts: Path | None = None,
    out: Path = Path("mfgeom-dose-response"),
) -> None:
    """Steer at these layers (default: the middle one). The controls run at the first dose."""
    source = mg.ActivationCache(model)
    texts = mg.read_stimuli(stimuli) if stimuli else mg.data.foundations()
    dirs = mg.fit(source.capture(texts).train, mg.mean_diff, controls=controls)
    table = mg.read_prompts(prompts) if prompts else mg.data.prompts()
    nulls = {"controls": controls, "control_doses": doses[:1], "checkpoint": out / "progress"}
    summary = mg.steering.specificity(
        mg.steering.sweep(source.model, dirs, table, "add", layers, sorted(doses), **nulls)
    )

    print(
        summary[["on_target", "off_target", "contrast", "kl", "p", "cell_verdict"]].to_dataframe().round(3).to_string()
    )
    mg.save_result(summary, out / "dose_response.nc")
    for term in ("on_target", "kl"):
        mg.plot.save(mg.plot.dose_response(summary, term), out / f"{term}.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
