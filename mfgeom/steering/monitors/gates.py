"""`when`: edits that act only in the rows whose prompt a monitor flags.

A first pass reads each new prompt just as the monitor's negatives were read, in the model without any hooks. So the
gate keeps its rate of false alarms under any template, system prompt or edit of the job that follows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool

from mfgeom.core import undo
from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.text.conversations import Text, prompt_and_reply
from mfgeom.engine.conditions import Hook
from mfgeom.hooks.capture import capture
from mfgeom.hooks.placement import restrict
from mfgeom.models.attached import set_aside
from mfgeom.models.info import ModelInfo
from mfgeom.models.text.rows import Row
from mfgeom.steering.monitors.monitor import Monitor
from mfgeom.steering.setup import config_for

AT_ONCE = 100_000
"""Characters of text whose activations are held at one time."""


def when(monitor: Monitor, hooks: Sequence[Hook]) -> list[Hook]:
    """Apply hooks only where a monitor flags the prompt, and there only at the generated positions.

    The results of `score`, `sweep` and `generate` then say in `fired` which rows those were.

    Args:
        monitor: One that was fitted on prompts, and not on replies.
        hooks: Any edits, your own included.

    Returns:
        A hook list, for mfgeom's calls. Your own calls of the model show it no prompts, and are refused.

    >>> monitor = mg.Monitor.fit(dirs, mg.capture(model, mg.data.neutrals("scene")), 2, "care", false_alarms=0.05)
    >>> gated = mg.when(monitor, mg.add(dirs, "care", 0.3, layers=[1]))
    >>> mg.steering.generate(model, "Rain fell on", gated, max_new_tokens=2)["fired"].dtype
    dtype('bool')
    """
    if not isinstance(monitor, Monitor):
        raise MfgeomError(f"A gate needs a monitor from `mg.Monitor.fit`, not a {type(monitor).__name__}.")
    if monitor.reads_replies:
        raise MfgeomError(
            "This monitor reads replies, and a gate must decide before the reply is written. "
            'Fit it on prompts, or capture its negatives with positions="user".'
        )
    return restrict(hooks, gate=_Gate(monitor))


def in_batches(monitor: Monitor, info: ModelInfo, texts: Stimuli) -> Iterator[Activations]:
    """Capture texts as the monitor's negatives were captured, a batch at a time."""
    config = config_for(info, monitor.dirs, None, as_fitted=True)
    batch = texts.frame["text"].str.len().cumsum().to_numpy() // AT_ONCE
    for number in np.unique(batch):
        yield capture(info.model, texts.select(batch == number), config, monitor.dirs.layers)


@dataclass(eq=False)
class _Gate:
    monitor: Monitor
    revision: Any = None
    known: dict[Text, bool] = field(default_factory=dict)

    def __call__(self, info: ModelInfo | None, rows: Sequence[Row]) -> Bool[np.ndarray, " row"]:
        prompts = [prompt_and_reply(row.source)[0] for row in rows]
        if info is not None:
            if self.revision != info.identity():
                self.revision, self.known = info.identity(), {}
            new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.known]
            if new:
                with undo.Scope():
                    set_aside(info)
                    flags = [
                        self.monitor.flags(acts) for acts in in_batches(self.monitor, info, Stimuli.from_texts(new))
                    ]
                self.known |= zip(new, np.concatenate(flags).tolist(), strict=True)
        return np.array([self.known[prompt] for prompt in prompts])
