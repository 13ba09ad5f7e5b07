"""`learn`: the steering vector that moves a judge's rating most for its KL, in closed form.

1. Sample replies from the unedited model, and have them rated.
2. For each reply, take the gradient `g` of its log-probability with respect to a vector that is added at each layer.
3. Adding `v` changes the mean rating by `mean(a * g.v)`, where `a` is the reply's rating less its prompt's mean.
   It costs a KL of `mean((g.v)**2) / 2`. The best ratio is at the least-squares fit of `a` on `g`.
4. There are far more numbers than replies, so the fit is a ridge regression, in units of each layer's norm.
5. The fit overstates its own KL, so the vector's size is set by generating on prompts that it never saw.
"""

from dataclasses import replace
from functools import partial

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mfgeom.core.errors import MfgeomError
from mfgeom.core.fitted import Fitted
from mfgeom.core.layers import Layers
from mfgeom.core.storage.tensors import stacked
from mfgeom.core.text.positions import Positions, Selection, as_selection, describe_selection
from mfgeom.core.vectors import Vectors
from mfgeom.engine.sites import layers_to_read
from mfgeom.hooks.edits import add, hook_for
from mfgeom.hooks.reading import distinct, stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.steering.effects.gradients import Backward, Seen, at_each_tap
from mfgeom.steering.effects.search import sizes_on_new_replies
from mfgeom.steering.evidence.replies import MOST_UNRATED
from mfgeom.steering.judged.results import advantages, as_table, unedited_ratings
from mfgeom.steering.judged.sampled import Sampled
from mfgeom.steering.judged.task import Judged

PENALTY = 3.0
"""Times the mean squared length of the gradients. Anything from 0.3 to 10 does about as well."""
FEWEST_PROMPTS = 3
"""One for each half of the fit, and one to set the size."""


@uses_model
def learn(
    model: Model,
    judged: Judged,
    kl: float = 2.0,
    layers: Layers | None = None,
    positions: Positions = "all",
    *,
    config: HookConfig | None = None,
) -> Vectors:
    """Learn the vector that raises a judge's rating most for a stated KL. There are no pairs and no training loop.

    Args:
        model: From `load_model`.
        judged: The task. Three quarters of its prompts fit the vector, and the others set its size.
        kl: How far a dose of 1 moves the model from the unedited one, in nats over a whole reply.
        layers: Where it is added. By default everywhere but layer 0, which llama.cpp cannot edit.
        positions: The tokens that it will be added to. Give `add` the same.
        config: The site and template. By default, those that the model was loaded with.

    Returns:
        A vector for each judge, with the judge's name or else as `concept`. They remember the task's prompts, which
        never count as evidence for them. Their `agreement` says how alike two halves of the prompts make them.

    >>> task = mg.Judged(mg.data.questions()[:4], lambda prompts, replies: map(len, replies), max_new_tokens=4)
    >>> hooks = mg.add(mg.steering.learn(model, task, kl=0.5), "concept", 1.0)
    """
    if not isinstance(judged, Judged):
        raise MfgeomError("`learn` needs a judged task: `mg.Judged(prompts, judge)`. For labelled texts, use `mg.fit`.")
    if not 0 < kl < np.inf:
        raise MfgeomError(f"The target KL must be above 0, not {kl}. For the opposite behaviour, add a negative dose.")
    judged.require_slopes()
    info, selection = info_of(model), as_selection(positions)
    config = config or info.config
    provenance = replace(stamp(info.identity(), config), estimator="learn", positions=describe_selection(selection))
    hook_for(provenance, None)  # It refuses a site that cannot be edited.
    chosen = layers_to_read(info, config, (info.layers[1:] or info.layers) if layers is None else layers)
    part = _parts(judged)
    sampled = Sampled(info, config, judged, np.flatnonzero(part == 2).tolist())
    gains = _advantages(sampled)
    gradients, norms = _gradients(sampled, [config.hook(layer) for layer in chosen], selection)

    side = torch.from_numpy(np.repeat(part, judged.samples))
    first, second, whole = (_ridge(gradients[rows], gains[rows]) for rows in (side == 0, side == 1, side < 2))
    held_back = gradients[side == 2]
    values = einops.rearrange(whole, "(layer d) judge -> layer judge d", layer=len(chosen)) * norms
    unsized = Vectors(values, tuple(judged.judges), chosen, provenance, Fitted.on_prompts(judged.prompts))
    fisher = (held_back @ whole).square().mean(0).double().numpy()
    if not (fisher > 0).all():
        raise MfgeomError(
            "No reply depends on these layers and positions, or only the held-back prompts' ratings vary. "
            "Use more of each."
        )

    edits = [partial(add, unsized, concept, positions=positions) for concept in unsized.concepts]
    sizes, reached = sizes_on_new_replies(sampled, edits, np.full(len(edits), float(kl)), np.sqrt(2 * kl / fisher))
    if np.isnan(sizes).any():
        raise MfgeomError(
            f"No size was found with a KL of {kl:g}; the nearest was {reached[np.isnan(sizes)][0]:.3g}. "
            "Ask for less, or allow longer replies."
        )
    cosines = (
        torch.cosine_similarity(first, second, dim=0),
        torch.cosine_similarity(held_back @ first, held_back @ second, dim=0),
    )
    agreement = {
        name: {"cosine": float(cosine), "effect": float(effect)}
        for name, cosine, effect in zip(unsized.concepts, *cosines, strict=True)
    }
    sized = values * einops.rearrange(torch.from_numpy(sizes).float(), "judge -> judge 1")
    return replace(unsized, values=sized, agreement=agreement)


def _parts(judged: Judged) -> Int[np.ndarray, " prompt"]:
    """For each prompt, 0 or 1 for the half of the fit that it is in, or 2 if it is held back."""
    prompts, ids = distinct(judged.prompts)
    if len(prompts) < FEWEST_PROMPTS:
        raise MfgeomError(f"Learning needs at least {FEWEST_PROMPTS} different prompts, and works well from about 40.")
    return np.random.default_rng(judged.seed).permutation(np.resize([0, 1, 2, 0, 1, 0, 2, 1], len(prompts)))[ids]


def _advantages(sampled: Sampled) -> Float[Tensor, "reply judge"]:
    """0 for a reply that the judge could not rate."""
    ratings, names = unedited_ratings(sampled), list(sampled.task.judges)
    pattern = "(judge prompt) sample -> (prompt sample) judge"
    gains = einops.rearrange(advantages(ratings).fillna(0).to_numpy(), pattern, judge=len(names))
    unrated = einops.rearrange(ratings.isnull().to_numpy(), pattern, judge=len(names)).mean(0)
    for name, own, share in zip(names, gains.T, unrated, strict=True):
        if share > MOST_UNRATED:
            raise MfgeomError(
                f"The judge of {name!r} could not rate {share:.0%} of the replies. Look at them in "
                '`score(model, judged)["text"]`: a model that thinks first needs a larger max_new_tokens.'
            )
        if not own.any():
            raise MfgeomError(
                f"The judge of {name!r} gave all replies to a prompt the same rating, so it never varies and there is "
                "nothing to learn from. Use a graded judge, such as `judges.persona`, or prompts that draw the "
                "behaviour out."
            )
    return torch.from_numpy(gains / gains.std(0)).float()


def _gradients(
    sampled: Sampled, names: list[str], selection: Selection
) -> tuple[Float[Tensor, "reply number"], Float[Tensor, "layer 1 1"]]:
    """Each reply's gradient at all layers, in units of their typical token norms; and those norms."""

    def reduce(seen: Seen) -> Float[Tensor, "batch _d_model_and_2"]:
        counts = seen.gradient.any(-1)
        log_norms = torch.linalg.vector_norm(seen.stream, dim=-1).log().where(counts, 0)
        return einops.pack([seen.gradient.sum(1), log_norms.sum(1), counts.sum(1).float()], "batch *")[0]

    backward = Backward(sampled.info, sampled.config, as_table(sampled), selection, names, at_each_tap, names)
    batches = [(batch.sequences, stacked(batch.reduced).cpu()) for batch in backward.run(reduce)]
    order = np.argsort(np.concatenate([sequences for sequences, _ in batches]))
    found = torch.cat([part for _, part in batches], 1)[:, order[backward.to_rows.indices[: len(sampled.heads)]]]
    # The geometric mean, since a few tokens have huge norms.
    norms = einops.rearrange((found[..., -2].sum(1) / found[..., -1].sum(1).clamp(min=1)).exp(), "layer -> layer 1 1")
    return einops.rearrange(found[..., :-2] * norms, "layer reply d -> reply (layer d)"), norms


def _ridge(x: Float[Tensor, "reply number"], y: Float[Tensor, "reply judge"]) -> Float[Tensor, "number judge"]:
    """Solved over the replies or over the numbers, whichever are fewer."""
    is_wide = len(x) < x.shape[1]
    products = (x @ x.T if is_wide else x.T @ x).double()
    products.diagonal().add_(PENALTY * products.trace().clamp(min=1e-30) / len(x))
    solved = torch.linalg.solve(products, (y if is_wide else x.T @ y).double()).float()
    return x.T @ solved if is_wide else solved
