"""Progress bars. They appear only for work that lasts, and `TQDM_DISABLE=1` turns them off."""

import sys
from typing import Any

from tqdm import tqdm


def progress(description: str, total: int, unit: str, initial: int = 0) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(desc=description, total=total, initial=initial, unit=unit, delay=0.5, mininterval=interval, leave=False)
