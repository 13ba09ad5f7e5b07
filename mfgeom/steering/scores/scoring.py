"""Exact scores of a task under any conditions. `score`, sweeps and the patching checks all come through here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.storage.files import PathLike
from mfgeom.engine.checkpoint import Checkpoint
from mfgeom.engine.conditions import Hook, fired
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job
from mfgeom.engine.rounding import rounding_of
from mfgeom.hooks.reading import stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of, uses_model
from mfgeom.models.text.rows import Row
from mfgeom.steering.judged.results import scored
from mfgeom.steering.judged.sampled import Sampled
from mfgeom.steering.judged.task import Judged
from mfgeom.steering.scores.sequences import Sequences, divergence, read_scores
from mfgeom.steering.scores.task import Metric, Prompts, Task, are_texts, require_no_metric
from mfgeom.steering.scores.units import Units, prompt_numbers


class Measured(NamedTuple):
    """For each row of the task's table."""

    baseline: Float[np.ndarray, " row"]
    effect: Float[np.ndarray, "condition row"]
    kl: Float[np.ndarray, "condition row"]


@uses_model
def score(
    model: Model,
    prompts: Prompts | Judged,
    hooks: Sequence[Hook] = (),
    system: str | None = None,
    *,
    metric: Metric | None = None,
    config: HookConfig | None = None,
) -> xr.Dataset:
    """Score each item of a task: by its continuations' log-probabilities, or by a judge's rating of sampled replies.

    Args:
        model: From `load_model`.
        prompts: A prompt table, as from `read_prompts`; a `Judged` task; or plain texts, whose loss is wanted.
        hooks: Edits to score under.
        system: A system prompt to score under, as a baseline for an edit.
        metric: Instead of the continuations, a function from the logits at each prompt's end,
            `[prompt, vocabulary]`, to one number a prompt.
        config: The template and protocol. By default, those that the model was loaded with.

    Returns:
        `score`, and `mass`: the probability on a prompt's listed answers, averaged over an item's prompts. Both
        are over `item`, or over `row` if the table has no items. A balanced table adds `bias`, the lean toward
        "Yes" or "(A)".

        For a `Judged` task, each prompt's mean rating, `score`, and these means over its replies: `kl`, of the edited
        model from the unedited one, summed over the reply; `perplexity` under the unedited model; `repetition`;
        `length` in tokens; and the shares that are `empty`, `broken` or `unrated`. `text` and `rating` are over
        `(item, sample)`. `baseline` is the unedited model's `score`, and `effect` is the change from it.

        For plain texts, `loss`: the mean negative log-probability of a text's tokens. `score` is their sum, negated.

    >>> table = pd.DataFrame({"prompt": "Rain", "continuation": [" fell", " rose"], "item": 0, "weight": [1, -1]})
    >>> mg.steering.score(model, table)["score"].dims
    ('item',)
    """
    info = info_of(model)
    config = config or info.config
    attrs = stamp(info.identity(), config if system is None else config.replace(system=system)).attrs()
    if isinstance(prompts, Judged):
        require_no_metric(metric)
        sampled = Sampled(info, config, prompts)
        rows = sampled.heads_under(system)[:: prompts.samples] * len(prompts.judges)
        return scored(sampled, hooks, system).assign(where_fired(info, hooks, rows)).assign_attrs(attrs)
    is_plain = metric is None and are_texts(prompts)
    task = Task.of_texts(info, prompts, config, system) if is_plain else Task.of(info, prompts, config, metric, system)
    units = task.units
    values = measure(info, config, task, [hooks], "Scoring", unedited=False).effect[0]
    variables: dict[str, Any] = {"score": (units.axis, units.total(values))}
    if is_plain:
        variables["loss"] = (units.axis, -values / [len(row.ids) - row.prompt_length for row in task.rows])
    elif metric is None:
        mass = _mass(task, values)
        variables["mass"] = (units.axis, mass if units.axis == "row" else units.prompt_mean(mass))
    if units.has_bias:
        variables["bias"] = (units.axis, units.total(values, "bias_weight"))
    if info.dtype.itemsize < 4:
        attrs["rounding_floor"] = rounding_of(info, config).floor
    return xr.Dataset(variables | where_fired(info, hooks, task.rows, units), units.coords(), attrs)


def where_fired(
    info: ModelInfo, hooks: Sequence[Hook], rows: Sequence[Row], units: Units | None = None
) -> dict[str, Any]:
    """Under gated hooks, whether they acted on any of each item's rows. Without `units`, a row is an item."""
    if (found := fired(info, hooks, rows)) is None:
        return {}
    return {"fired": ("item", found) if units is None else (units.axis, np.bincount(units.of_row, found) > 0)}


def _mass(task: Task, log_probs: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
    """For each row, the chance that its prompt goes on with any of the listed answers."""
    numbers = prompt_numbers(task.table)
    mass = np.zeros(numbers.max() + 1)
    counted: set[tuple[int, tuple[int, ...]]] = set()
    # Shorter answers go first, since each one's chance includes that of every answer that starts with it.
    for index in np.argsort([len(row.ids) for row in task.rows]):
        row, number = task.rows[index], numbers[index]
        starts = {(number, row.ids[:length]) for length in range(row.prompt_length + 1, len(row.ids) + 1)}
        if counted.isdisjoint(starts):
            counted.add((number, row.ids))
            mass[number] += np.exp(log_probs[index])
    return mass[numbers]


def measure(
    info: ModelInfo,
    config: HookConfig,
    task: Task,
    conditions: Sequence[Sequence[Hook]],
    title: str,
    checkpoint: PathLike | None = None,
    inputs: Sequence[object] = (),
    copies: int = 1,
    unedited: bool = True,
) -> Measured:
    """Score the task unedited and under each condition. `inputs` are whatever decides the conditions.

    With `copies`, a condition's hooks see the rows that many times over, and the first copy is scored.
    Without the `unedited` pass, the baseline is 0 and there is no KL.
    """
    sequences = Sequences.of(info, task.rows, conditions=conditions)
    results = {name: torch.full((len(conditions), len(task.rows)), torch.nan) for name in ("effect", "kl")}
    results["baseline"] = torch.full((len(task.rows),), torch.nan if unedited else 0.0)
    # What a metric computes cannot be told from its name.
    saved = Checkpoint(info, checkpoint if task.metric is None else None, results, task.rows, *inputs)
    job = Job(
        title,
        sequences.rows,
        sequences.spans,
        sequences.unembedded,
        conditions,
        pending=results["effect"][:, sequences.own_rows].isnan().numpy() if conditions else None,
        unedited=unedited,
        precise=True,
        copies=copies,
    )
    clean: list[Float[Tensor, "1 sequence vocabulary"]] = []

    def read(run: Pass) -> None:
        found = read_scores(run, task, sequences)
        values, next_token = found.values[::copies].cpu(), found.next_token[::copies]
        require_finite_scores(task, found.rows, values)
        if not run.conditions:
            results["baseline"][found.rows] = values[0]
            clean[:] = [next_token]  # This batch's edited passes come next.
            return
        cells = np.ix_(np.array(run.conditions), found.rows)
        if unedited:
            results["kl"][cells] = divergence(clean[0], next_token).cpu()[:, found.places]
        results["effect"][cells] = values - results["baseline"][found.rows]

    saved.run(config, job, read)
    return Measured(*(results[name].double().numpy() for name in Measured._fields))


def require_finite_scores(task: Task, rows: Int[np.ndarray, " row"], values: Float[Tensor, "copy row"]) -> None:
    is_broken = ~values.isfinite().all(0)
    if is_broken.any():
        place = int(is_broken.nonzero()[0, 0])
        raise MfgeomError(
            f"The model gave non-finite logits for {excerpt(task.rows[rows[place]].label)}. "
            "Lower the dose, or use float32."
        )
