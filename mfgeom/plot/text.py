"""Texts for notebooks: coloured by each token's projection, or side by side."""

from html import escape

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps, colors

from mfgeom.core.errors import MfgeomError


class Html(str):
    """HTML source that a notebook displays."""

    def _repr_html_(self) -> str:
        return str(self)


def tokens(projection: xr.DataArray, limit: float | None = None) -> Html:
    """Colour each token by its projection: red is positive, and blue negative.

    Each text gets a line, and hovering over a token shows its value.

    Args:
        projection: One layer and concept of `token_projection`.
        limit: The size that gets the full colour. By default the largest, or five times the median if that is less, so
            that one outlier does not wash out the rest.

    Returns:
        HTML that a notebook displays.
    """
    if "token" not in projection.coords or projection.size != projection.sizes["row"]:
        raise MfgeomError(
            "Choose one layer and one concept of `token_projection`, as in `.sel(layer=15, concept='care')`."
        )
    values = projection.to_numpy().ravel()
    sizes = np.nan_to_num(abs(values))
    limit = limit or float(min(sizes.max(), 5 * np.median(sizes)) or sizes.max()) or 1.0
    lines: dict[int, list[str]] = {}
    for text, token, value in zip(projection["source"].to_numpy(), projection["token"].to_numpy(), values, strict=True):
        # The scale's darkest shades are left out, so that black text stays readable.
        shade = colors.to_hex(colormaps["RdBu_r"](0.5 + 0.3 * np.clip(np.nan_to_num(value) / limit, -1, 1)))
        lines.setdefault(text, []).append(
            f'<span title="{value:+.3g}" style="background:{shade}">{escape(token)}</span>'
        )
    body = "".join(f'<div style="white-space:pre-wrap;margin:.3em 0">{"".join(line)}</div>' for line in lines.values())
    key = f"<small>Full blue is {-limit:.3g} or less, and full red is {limit:+.3g} or more.</small>"
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore" style="color:#000;background:#fff;padding:.5em">{body}{key}</div>'
    )


def generations(table: pd.DataFrame) -> Html:
    """Generated texts side by side: a row for each prompt, and a column for each condition.

    Args:
        table: From `steering.generate`.

    Returns:
        HTML that a notebook displays.
    """
    table = table if "condition" in table else table.assign(condition="text")
    columns = dict(list(table.groupby("condition", sort=False)))
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'

    def cell(row: pd.Series) -> str:
        alarms = ", ".join(
            f"{name} {row[name]:.2f}" for name in ("repetition", "perplexity") if pd.notna(row.get(name))
        )
        return f"<td {style}>{escape(row['text'])}<br><small>{alarms}</small></td>"

    lines = ["".join(f"<th {style}>{escape(str(name))}</th>" for name in ("prompt", *columns))]
    for place in range(min(map(len, columns.values()), default=0)):
        replies = [own.iloc[place] for own in columns.values()]
        lines.append(f"<th {style}>{escape(replies[0]['prompt'])}</th>" + "".join(map(cell, replies)))
    return Html(f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(lines)}</tr></table>')
