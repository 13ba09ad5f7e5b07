"""What users see as they work: short notebook displays, and progress bars."""

import sys
from collections.abc import Mapping
from html import escape
from typing import Any

from tqdm import tqdm

from mfgeom.core.provenance import Provenance


def card(title: str, facts: Mapping[str, object], provenance: Provenance | None = None) -> str:
    """A small HTML table. Facts that are None are left out."""
    if provenance is not None and provenance.model is not None:
        reading = f"{provenance.site}, {provenance.pooling} pooling, {provenance.protocol} protocol"
        facts = {**facts, "model": provenance.describe(), "read at": reading, "estimator": provenance.estimator}
    rows = "".join(
        f'<tr><th style="text-align:left">{escape(name)}</th><td style="text-align:left">{escape(str(value))}</td></tr>'
        for name, value in facts.items()
        if value is not None
    )
    caption = f'<caption style="text-align:left">{escape(title)}</caption>'
    return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'


def progress(description: str, total: int, unit: str, initial: int = 0) -> Any:
    """A bar appears only for work that lasts, and `TQDM_DISABLE=1` turns it off."""
    interval = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(desc=description, total=total, initial=initial, unit=unit, delay=0.5, mininterval=interval, leave=False)
