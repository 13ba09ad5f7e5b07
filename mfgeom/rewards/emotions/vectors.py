"""Emotion vectors by the method of Sofroniew et al. (2026), as the reward-vector paper applies it.

1. Average each text's activations, from some tokens in, and then each emotion's texts.
2. Subtract the mean of all the emotions.
3. Project out the principal components that hold half the variance of emotionless texts.
"""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.vectors import Vectors
from mfgeom.geometry.means.classes import class_means
from mfgeom.geometry.means.differences import centred
from mfgeom.models.config import HookConfig
from mfgeom.rewards.vectors.extraction import SITE


def text_config(config: HookConfig, skip: int = 0) -> HookConfig:
    """Say how plain texts are read for comparison with reward vectors.

    Args:
        config: The model's config.
        skip: How many of each text's first tokens to leave out.

    Returns:
        A config that takes the mean at the reward vectors' site, with no chat template.
    """
    return config.replace(**SITE, pooling="mean", skip_tokens=skip)


@in_full_precision
def emotion_vectors(stories: Activations, neutrals: Activations, variance: float = 0.5) -> Vectors:
    """Each emotion's mean minus the mean of all emotions, without the main axes of emotionless texts.

    Args:
        stories: Activations of texts whose concept is their emotion.
        neutrals: Activations of emotionless texts, from the same model and site.
        variance: Project out the components that hold this share of the neutrals' variance. 0 removes nothing.

    Returns:
        One vector for each layer and emotion.
    """
    if not 0 <= variance < 1:
        raise MfgeomError(f"The share of neutral variance to remove must be from 0 to under 1, not {variance}.")
    stories.provenance.require_same_model(neutrals.provenance)
    stories.provenance.require_same_site(neutrals.provenance)
    if stories.values.shape[-1] != neutrals.values.shape[-1]:
        raise MfgeomError("The stories and the neutral texts differ in width. Capture both from one model.")
    vectors = centred(class_means(stories))
    bases = (leading_components(rows, variance) for rows in neutrals.at(stories.layers).values)
    cleaned = [own - own @ basis.T @ basis for own, basis in zip(vectors.values, bases, strict=True)]
    return replace(vectors, values=torch.stack(cleaned))


def leading_components(rows: Float[Tensor, "row d_model"], variance: float) -> Float[Tensor, "rank d_model"]:
    """The fewest principal components that reach this share of the rows' variance."""
    _, sizes, components = torch.linalg.svd(rows.double() - rows.double().mean(0), full_matrices=False)
    variances = sizes.square()
    return components[variances.cumsum(0) - variances < variance * variances.sum()]
