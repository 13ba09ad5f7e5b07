"""Project each direction out of the stream, against two nulls (the paper's Appendix F, with controls)."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, run

import mfgeom as mg


def main(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    layers: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    controls: int = 20,
    stimuli: Path | None = None,
    prompts: Path | None = None,
    out: Path = Path("mfgeom-ablation"),
) -> None:
    """Ablate at these layers (default: the middle one). The model is a hub id, a folder or a hook config."""
    source = mg.ActivationCache(model)
    acts = source.capture(mg.read_stimuli(stimuli) if stimuli else mg.data.foundations())
    dirs = mg.fit(acts.train, mg.mean_diff, controls=controls)
    table = mg.read_prompts(prompts) if prompts else mg.data.prompts()
    effects = mg.steering.sweep(
        source.model, dirs, table, "ablate", layers, controls=controls, checkpoint=out / "progress"
    )
    summary = mg.steering.specificity(effects)

    print(
        summary[["on_target", "off_target", "specificity", "kl", "p", "cell_verdict"]]
        .to_dataframe()
        .round(3)
        .to_string()
    )
    mg.save_result(summary, out / "ablation.nc")
    mg.plot.save(mg.plot.against_controls(summary), out / "ablation.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
