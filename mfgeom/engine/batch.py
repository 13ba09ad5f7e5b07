"""A batch knows its rows: their tokens, padding, roles and conditions. Edits ask it which positions they see.

It lives on the CPU, so that asking never waits for an accelerator.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.text.positions import Selection, describe_selection, indices_of, slice_of
from mfgeom.models.info import info_at
from mfgeom.models.text.rows import Role, Row

HookValue = Shaped[Tensor, "..."]
"""Whatever a hook point gives."""
ByToken = Float[Tensor, "batch position ..."]
"""What a hook point gives if it has a vector for each token, or for each token and head."""
OWN_TOKENS = "own"
"""What is read by default: the response if there is one, and otherwise the text itself."""
_ROLES = {"system": [Role.SYSTEM], "user": [Role.USER], "response": [Role.ASSISTANT, Role.ENDING]}
_ROLES["reasoning"] = [Role.REASONING]
_PER_ROW = ("tokens", "real", "prompt_length", "reply_start", "roles", "difference", "condition", "place")
_USE_OURS = "Use `mg.capture`, `mg.steering.score` or `mg.steering.generate`, which know it."
_NO_MASK = "Pass an attention_mask, and no cache that another model or library has filled."
_UNKNOWN = {
    "real": f"which positions are padding. {_NO_MASK}",
    "tokens": f"the tokens so far. {_NO_MASK}",
    "prompt_length": f"where each prompt ends. {_NO_MASK}",
    "reply_start": f"where each prompt ends. {_NO_MASK}",
    "roles": f"which turn each token belongs to. {_USE_OURS}",
    "difference": f"each text's twin. {_USE_OURS}",
}


@dataclass(frozen=True, eq=False)
class Batch:
    """Whole texts, of which one pass computes the columns `window`. In the user's own calls, fields may be None."""

    tokens: Int[Tensor, "batch position"] | None
    real: Bool[Tensor, "batch position"] | None
    prompt_length: Int[Tensor, " batch"] | None
    reply_start: Int[Tensor, " batch"] | None
    window: slice
    roles: Int[Tensor, "batch position"] | None = None
    difference: Int[Tensor, " batch"] | None = None
    """Where each row first differs from its twin, or -1."""
    condition: Int[Tensor, " batch"] | None = None
    """Which of the stacked conditions each row belongs to, in ascending order."""
    place: Int[Tensor, "batch 2"] | None = None
    """Which of the caller's prompts each row comes from, and how many of those there are."""
    texts: Sequence[Row] = ()
    has_start: bool = True
    """Whether each row's first token is a start token, which edits spare."""
    may_go_on: bool = False
    """Whether tokens may follow that the batch does not hold."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """Answers that hold for any window."""
    part_of: tuple["Batch", slice] | None = None
    """For one condition's rows: the whole batch, and where in it they lie."""

    @classmethod
    def pad(cls, rows: Sequence[Row], left: bool = False) -> "Batch":
        """Masks come from lengths, never from a pad id, which is often the start token's too."""
        lengths = np.array([len(row.ids) for row in rows])
        real = np.arange(lengths.max()) < einops.rearrange(lengths, "batch -> batch 1")
        real = real[:, ::-1].copy() if left else real
        tokens, roles = np.full(real.shape, rows[0].ids[0], dtype=np.int64), np.zeros(real.shape, dtype=np.int64)
        tokens[real] = np.concatenate([row.ids for row in rows])
        roles[real] = np.concatenate([row.roles for row in rows])
        return cls(
            torch.from_numpy(tokens),
            torch.from_numpy(real),
            torch.tensor([row.prompt_length for row in rows]),
            torch.tensor([row.reply_start for row in rows]),
            slice(0, real.shape[1]),
            torch.from_numpy(roles),
            torch.tensor([-1 if row.difference is None else row.difference for row in rows]),
            torch.zeros(len(rows), dtype=torch.long),
            torch.tensor([row.place for row in rows]),
            list(rows),
            rows[0].has_start,
        )

    def __len__(self) -> int:
        return len(self.known("real"))

    def known(self, name: str) -> Shaped[Tensor, "batch ..."]:
        """A field, or a refusal if this call does not show it."""
        if (value := getattr(self, name)) is None:
            raise MfgeomError(f"This edit cannot be placed, since in this call it cannot know {_UNKNOWN[name]}")
        return value

    @property
    def position(self) -> Int[Tensor, "batch position"]:
        """Each token's index within its own text, whichever side the padding is on."""
        if "position" not in self.memo:
            self.memo["position"] = self.known("real").cumsum(-1) - 1
        return self.memo["position"]

    def at(self, start: int, stop: int) -> "Batch":
        """The same rows, for a pass over these columns."""
        return replace(self, window=slice(start, stop))

    def take(self, rows: Int[Tensor, " taken"] | slice) -> "Batch":
        """Some of the rows. A slice shares its tokens with this batch, so it sees those generated later."""
        parts: dict[str, Any] = {name: self.known(name)[rows] for name in _PER_ROW}
        texts = self.texts[rows] if isinstance(rows, slice) else [self.texts[row] for row in rows.tolist()]
        return replace(self, texts=texts, memo={}, part_of=None, **parts)

    def repeat(self, copies: int) -> "Batch":
        """The rows once for each of `copies` conditions."""
        condition = torch.arange(copies).repeat_interleave(len(self))
        return replace(self.take(torch.arange(len(self)).repeat(copies)), condition=condition)

    def of_condition(self, condition: int | None) -> tuple[slice, "Batch"] | None:
        """Where a condition's rows lie, and those rows as a batch. None if all of them have been dropped."""
        if condition is None:
            return slice(None), self
        if "parts" not in self.memo:
            present, counts = self.known("condition").unique_consecutive(return_counts=True)
            places = map(slice, (counts.cumsum(0) - counts).tolist(), counts.cumsum(0).tolist())
            self.memo["parts"] = {n: (own, self.take(own)) for n, own in zip(present.tolist(), places, strict=True)}
        if condition not in self.memo["parts"]:
            return None
        rows, part = self.memo["parts"][condition]
        return rows, replace(part, window=self.window, part_of=(self, rows))

    def on_device(
        self, name: Hashable, of: Callable[["Batch"], Shaped[Tensor, "_batch ..."]], device: torch.device
    ) -> Shaped[Tensor, "batch ..."]:
        """`of(batch)` on a device. It is sent there once a pass, however many layers and conditions ask for it."""
        whole, rows = self.part_of or (self, slice(None))
        if whole.memo.get("sent for") != whole.window:
            whole.memo.update({"sent for": whole.window, "sent": {}})
        sent = whole.memo["sent"]
        if (name, device) not in sent:
            sent[name, device] = of(whole).to(device)
        return sent[name, device][rows]

    def mask(self, selection: Selection, spare_start: bool, device: torch.device) -> Bool[Tensor, "batch new"]:
        """`select` for this pass's columns, on a device."""
        name = _key(selection, spare_start)
        return self.on_device(name, lambda whole: whole.select(selection, spare_start)[:, whole.window], device)

    def select(self, selection: Selection, spare_start: bool) -> Bool[Tensor, "batch position"]:
        """Which tokens of the whole texts are selected. A text with none is an error."""
        key = _key(selection, spare_start)
        if key not in self.memo:
            chosen = self.known("real") & self._matches(selection)
            if spare_start and self.has_start:
                chosen &= self.position > 0
            self._require_some(chosen, selection)
            self.memo[key] = chosen
        return self.memo[key]

    def _matches(self, selection: Selection) -> Bool[Tensor, "#batch position"]:
        position = self.position
        if not isinstance(selection, str):
            if self.texts or selection.shape != position.shape:
                raise MfgeomError(
                    f"A mask with a row for each text ({list(selection.shape)}) edits only your own calls on a "
                    "batch of that shape, since mfgeom reorders its rows. Use a name, indices or a slice."
                )
            return selection
        if selection == "all":
            return torch.ones_like(position, dtype=torch.bool)
        if selection == OWN_TOKENS:
            roles = self.known("roles")
            answers = roles == Role.ASSISTANT
            return torch.where(answers.any(-1, keepdim=True), answers, (roles == Role.USER) | (roles == Role.ENDING))
        if selection in _ROLES:
            return torch.isin(self.known("roles"), torch.tensor(_ROLES[selection]))
        if selection == "prompt":
            return position < self._column("prompt_length")
        if selection == "generated":  # The first new token is chosen at the prompt's last position.
            return position >= self._column("prompt_length") - 1
        if selection == "prompt_end":
            return position == self._column("reply_start") - 1
        if selection == "first_difference":
            return position == self._column("difference")
        if (indices := indices_of(selection)) is not None:
            return torch.stack([position == self._absolute(index) for index in indices]).any(0)
        part = slice_of(selection)
        start = torch.as_tensor(self._absolute(part.start or 0)).clamp(min=0)
        chosen = (position >= start) & ((position - start) % (part.step or 1) == 0)
        if part.stop is not None:
            return chosen & (position < self._absolute(part.stop))
        return chosen & (position < self._column("prompt_length")) if (part.start or 0) < 0 else chosen

    def _absolute(self, index: int) -> Int[Tensor, "batch 1"] | int:
        """A negative index counts back from the prompt's end."""
        return index if index >= 0 else self._column("prompt_length") + index

    def _column(self, name: str) -> Int[Tensor, "batch 1"]:
        return einops.rearrange(self.known(name), "batch -> batch 1")

    def _require_some(self, chosen: Bool[Tensor, "batch position"], selection: Selection) -> None:
        name = describe_selection(selection)
        if self.may_go_on or name == "all" or chosen.any(-1).all():
            return
        row = int(chosen.any(-1).long().argmin())
        text = f"the text {excerpt(self.texts[row].label)}" if self.texts else f"row {row} of the batch"
        hints = {
            OWN_TOKENS: "It has no user's or assistant's turn. Name the positions to read.",
            "system": "It has no system prompt.",
            "response": "It has no assistant's turn or ending.",
            "reasoning": "It holds no thoughts, or the chat template leaves them out.",
            "first_difference": "That needs a twin: a row of the same group, with a different text.",
        }
        hint = hints.get(name, "Position 0 is the start token, which edits spare unless spare_start=False.")
        length = int(self.known("real")[row].sum())
        raise MfgeomError(f"The positions {name!r} match no token of {text}, which has {length}. {hint}")


def _key(selection: Selection, spare_start: bool) -> tuple[str | int, bool]:
    return selection if isinstance(selection, str) else id(selection), spare_start


def batch_at(hook: Any, stream: HookValue) -> Batch:
    """The batch that a hook is looking at: the engine's, or what is known of the user's own call."""
    rows, new = stream.shape[:2]
    if hook is None:  # A hook function that is called by hand gets whole texts with no padding.
        ends = torch.full((rows,), new)
        numbers = einops.repeat(torch.arange(rows), "batch -> batch position", position=new)
        return Batch(numbers, torch.ones(rows, new, dtype=torch.bool), ends, ends, slice(0, new))
    info = info_at(hook)
    if info is None:
        raise MfgeomError(
            "mfgeom has not seen this model, so its hooks cannot tell padding from text. "
            "Call `mg.load_model(model)` once before using them."
        )
    batch = info.batch
    if batch is None:
        call = info.kind.watcher.call
        if call is None or call.real is None:
            return Batch(None, None, None, None, slice(0, new))
        if call.batch is None:
            real = call.real.cpu()
            lengths = None if call.prompt_columns is None else real[:, : call.prompt_columns].sum(-1)
            tokens = None if call.tokens is None else call.tokens.cpu()
            window = slice(max(0, real.shape[1] - new), real.shape[1])
            call.batch = Batch(tokens, real, lengths, lengths, window, may_go_on=call.may_go_on)
        batch = call.batch
    if stream.ndim < 3 or (rows, new) != (len(batch), batch.window.stop - batch.window.start):
        raise MfgeomError(
            f"The hook point {hook.name!r} gives the shape {list(stream.shape)}, not one vector for each token. "
            "Choose another site."
        )
    return batch
