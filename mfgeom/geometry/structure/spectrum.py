"""How many dimensions a set of directions spans."""

import numpy as np
import xarray as xr
from jaxtyping import Float

from mfgeom.geometry.cosines import mean_cosine, square


def spectrum(cosines: xr.DataArray, variance: float = 0.9) -> xr.Dataset:
    """Count the dimensions that a set of directions spans, from the eigenvalues of their cosines.

    Args:
        cosines: The cosines of a set of directions with itself.
        variance: The share of the variance that the effective dimensions must hold.

    Returns:
        - `effective_dim`: the components that hold that share after centring, as in the paper. Centring removes the
          shared axis, so six directions score 5 even when nearly identical.
        - `effective_dim_uncentred` and `participation_ratio`: these do fall to 1 on collapse.
        - `pc1_share`: the first uncentred component's share. `pc1_bound` is the least that the mean cosine allows; the
          two agree for any near-equal cosines, so their agreement is algebra and not evidence.
    """
    matrices = square(cosines)
    k = matrices.sizes["concept"]
    mean = mean_cosine(matrices).where(matrices.notnull().all(["concept", "other"]))
    values = np.nan_to_num(matrices.to_numpy())
    centring = np.eye(k) - 1 / k
    plain, centred = (np.linalg.eigvalsh(m)[..., ::-1].clip(0) for m in (values, centring @ values @ centring))
    results = {
        "effective_dim": _components(centred, variance),
        "effective_dim_uncentred": _components(plain, variance),
        "participation_ratio": k**2 / np.square(plain).sum(-1).clip(1e-12),
        "pc1_share": plain[..., 0] / k,
    }
    labelled = {name: mean.copy(data=value).where(mean.notnull()) for name, value in results.items()}
    return xr.Dataset({**labelled, "pc1_bound": (1 + (k - 1) * mean) / k}, attrs=cosines.attrs)


def _components(eigenvalues: Float[np.ndarray, "*batch component"], variance: float) -> Float[np.ndarray, "*batch"]:
    total = eigenvalues.sum(-1, keepdims=True)
    needed = (eigenvalues.cumsum(-1) < variance * total - 1e-9).sum(-1) + 1.0
    return np.where(total[..., 0] > 1e-6, needed, 0.0)
