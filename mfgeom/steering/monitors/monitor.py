"""`Monitor`: a direction with a threshold that keeps its rate of false alarms.

1. A text's score is its projection on the direction: the mean over its tokens, or the highest mean over a window.
2. Some negatives show how that score goes with length, and scores are standardised by that.
3. Other negatives set the threshold, as one of their highest standardised scores (`thresholds`).

None of these negatives may have fitted the direction, and texts of one group count once.
"""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Float

from mfgeom.core.activations import Activations
from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing
from mfgeom.core.limits import MAX_ROWS, require_count
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike
from mfgeom.core.storage.tensors import load_tensors, save_tensors
from mfgeom.core.text.conversations import Text, prompt_and_reply, transcript
from mfgeom.core.text.splits import linked
from mfgeom.core.vectors import Vectors
from mfgeom.probes.scores import project
from mfgeom.steering.monitors.thresholds import LengthScale, allowed_above, needed

FEWEST_FOR_LENGTH = 20
_BEFORE_THE_REPLY = ("prompt", "system", "user", "prompt_end")
_READING = ("pooling", "positions", "clip", "skip_tokens", "start_token", "chat_template", "system", "template_options")


@dataclass(frozen=True, eq=False, repr=False)
class Monitor:
    """Flags texts that lie unusually far along a direction. Make one with `Monitor.fit`.

    With 95% confidence, it flags at most `false_alarms` of new negatives of the kind that it was fitted on.
    That holds for all such texts together. It says nothing about any other kind of text.

    Args:
        dirs: The one direction. Its provenance says how texts must be read.
        false_alarms: The stated rate.
        window: The tokens in a window, or None for whole texts.
        scale: How scores are standardised by length.
        negatives: The sorted, standardised scores that set the threshold.
        reads_replies: Whether it was fitted on the replies in conversations.
    """

    dirs: Directions
    false_alarms: float
    window: int | None
    scale: LengthScale
    negatives: Float[np.ndarray, " negative"]
    reads_replies: bool

    @classmethod
    @in_full_precision
    def fit(
        cls,
        dirs: Directions | Vectors,
        negatives: Activations,
        layer: int,
        concept: str | None = None,
        false_alarms: float = 0.01,
        window: int | None = None,
    ) -> "Monitor":
        """Set a threshold from texts that must not be flagged.

        Args:
            dirs: The directions.
            negatives: Activations of such texts: at least 299 for 1%, or 59 for 5%. Any beyond that, up to a third,
                standardise by length. Texts that `dirs` was fitted on are left out, and so are the concept's positives
                if both of its classes are here.
            layer: The one to read.
            concept: The one to watch for, if `dirs` holds several.
            false_alarms: The highest share of new negatives that may be flagged.
            window: Take the highest mean over this many tokens, for a behaviour that fills only a part of a long text.
                Capture with `pooling="none"` for it.

        Returns:
            The monitor.

        >>> scenes = mg.capture(model, mg.data.neutrals("scene"), layers=[2])
        >>> monitor = mg.Monitor.fit(dirs, scenes, layer=2, concept="care", false_alarms=0.05)
        >>> monitor.flags(mg.capture(model, ["She comforted him."])).dims
        ('row',)
        """
        dirs = (dirs.directions() if isinstance(dirs, Vectors) else dirs).select(concept, layer)
        dirs.require_single()
        if len(dirs.concepts) > 1 or len(dirs.layers) > 1:
            raise MfgeomError(f"A monitor watches one layer and one concept. Choose from: {listing(dirs.concepts)}.")
        dirs.require_finite()
        if not 0 < false_alarms < 1:
            raise MfgeomError(f"false_alarms is a share between 0 and 1, such as 0.01, not {false_alarms}.")
        if window is not None:
            require_count("tokens in a window", window, MAX_ROWS)
        found, texts = _measured(dirs, negatives, window)
        usable = np.random.default_rng(0).permutation(np.flatnonzero(_are_independent(dirs, texts)))
        spare = min(len(usable) - needed(false_alarms), len(usable) // 3)
        if spare < 0:
            raise MfgeomError(
                f"A false-alarm rate of {false_alarms:.3g} needs {needed(false_alarms):,} negatives, and there are "
                f"{len(usable):,} that count: each group or text once, and none that fitted the direction. "
                "Give more, or allow more false alarms."
            )
        for_length, for_threshold = np.split(usable, [spare if spare >= FEWEST_FOR_LENGTH else 0])
        scores, lengths = found["raw"].to_numpy(), found["length"].to_numpy()
        scale = LengthScale.of(scores[for_length], lengths[for_length]) if len(for_length) else LengthScale()
        known = {name: value for name, value in asdict(negatives.provenance).items() if value or name in _READING}
        reading = replace(dirs.provenance, **known)
        replies = reading.positions not in _BEFORE_THE_REPLY and any(prompt_and_reply(own)[1] for own in texts.inputs)
        standard = np.sort(scale.standardised(scores, lengths)[for_threshold])
        return cls(
            Directions(dirs.values, dirs.concepts, dirs.layers, reading), false_alarms, window, scale, standard, replies
        )

    def __repr__(self) -> str:
        window = "" if self.window is None else f", window {self.window}"
        lengths = "" if len(self.scale.lengths) > 1 else ", not standardised by length"
        return (
            f"Monitor({self.dirs.concepts[0]!r} at layer {self.dirs.layers[0]}{window}, "
            f"at most {self.false_alarms:.3g} false alarms from {len(self.negatives)} negatives{lengths}; "
            f"for {self.dirs.provenance.describe()})"
        )

    @property
    def threshold(self) -> float:
        """A text is flagged if its standardised score is above this."""
        return float(self.negatives[-1 - allowed_above(len(self.negatives), self.false_alarms)])

    def flags(self, acts: Activations) -> xr.DataArray:
        """Decide on each text.

        Args:
            acts: Activations that were captured in the same way as the negatives.

        Returns:
            True or false over `row`, with one row for each text. The coordinates are its standardised `score` and its
            `length`. With a window they also hold the highest window's `tokens`, and its `start` and `stop` positions.
        """
        score = self._scores(acts)
        return (score > self.threshold).assign_coords(score=score).rename("flagged")

    def p(self, acts: Activations) -> xr.DataArray:
        """Say how unusual each text is.

        Args:
            acts: As for `flags`.

        Returns:
            Over `row`, the share of negatives that score as high. The text counts as one of them.
        """
        score, count = self._scores(acts), len(self.negatives)
        return score.copy(data=(count + 1 - np.searchsorted(self.negatives, score)) / (count + 1)).rename("p")

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `Monitor.load` reads. It holds no text.

        Args:
            path: The file to write.
        """
        tensors = {
            "values": self.dirs.values,
            "negatives": torch.tensor(self.negatives),
            "scale": torch.tensor(np.array(self.scale)),
        }
        header = {name: getattr(self, name) for name in ("false_alarms", "window", "reads_replies")}
        labels = {
            "concepts": self.dirs.concepts,
            "layers": self.dirs.layers,
            "provenance": asdict(self.dirs.provenance),
        }
        save_tensors(path, "monitor", tensors, header | labels)

    @classmethod
    def load(cls, path: PathLike) -> "Monitor":
        """Read a file that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The monitor.
        """
        tensors, header = load_tensors(path, "monitor")
        try:
            labels = tuple(header["concepts"]), tuple(header["layers"]), Provenance(**header["provenance"])
            dirs, scale = Directions(tensors["values"].clone(), *labels), LengthScale(*tensors["scale"].numpy().copy())
            return cls(
                dirs,
                header["false_alarms"],
                header["window"],
                scale,
                tensors["negatives"].numpy().copy(),
                header["reads_replies"],
            )
        except (KeyError, TypeError) as error:
            raise MfgeomError(f"{path} is a damaged monitor file ({error}). Save it again.") from error

    def _scores(self, acts: Activations) -> xr.DataArray:
        ours, theirs = self.dirs.provenance, acts.provenance
        for name in _READING if ours.pooling and theirs.pooling else ():
            if getattr(ours, name) != getattr(theirs, name):
                raise MfgeomError(
                    f"The monitor's negatives were captured with {name}={getattr(ours, name)!r}, and these texts with "
                    f"{getattr(theirs, name)!r}. Its rate of false alarms would not hold. Capture both alike."
                )
        found = _measured(self.dirs, acts, self.window)[0]
        score = self.scale.standardised(found["raw"].to_numpy(), found["length"].to_numpy())
        coords = {name: ("row", column.to_numpy()) for name, column in found.drop(columns="raw").items()}
        return xr.DataArray(score, {"row": range(len(score)), **coords}, "row")


def _measured(dirs: Directions, acts: Activations, window: int | None) -> tuple[pd.DataFrame, Stimuli]:
    """Each text's `raw` score and `length`, and the texts. A length is in tokens if those are known, else in bytes."""
    along, frame = project(dirs, acts).to_numpy().ravel(), acts.stimuli.frame
    if acts.provenance.pooling != "none" and not {"row", "position", "token"} <= set(frame):
        if window is not None:
            raise MfgeomError('A window needs every token: `mg.capture(model, texts, mg.HookConfig(pooling="none"))`.')
        lengths = [_length(text, acts.provenance.positions) for text in acts.stimuli.inputs]
        return pd.DataFrame({"raw": along, "length": np.array(lengths, dtype=float)}), acts.stimuli
    is_first = frame["row"].ne(frame["row"].shift()).to_numpy()
    firsts, tokens, positions = np.flatnonzero(is_first), frame["token"].tolist(), frame["position"].tolist()
    rows = []
    for first, own in zip(firsts.tolist(), np.split(along, firsts[1:]), strict=True):
        size, sums = min(window or len(own), len(own)), np.r_[0, own.cumsum()]
        means = (sums[size:] - sums[:-size]) / size
        start = first + int(means.argmax())
        where = {
            "start": positions[start],
            "stop": positions[start + size - 1] + 1,
            "tokens": "".join(tokens[start : start + size]),
        }
        rows.append({"raw": means.max(), "length": float(len(own)), **(where if window else {})})
    return pd.DataFrame(rows), acts.stimuli.select(is_first)


def _length(text: Text, positions: str | None) -> int:
    prompt, reply = prompt_and_reply(text)
    if positions in _BEFORE_THE_REPLY:
        text = prompt
    elif reply and positions in (None, "response", "generated"):
        text = reply
    return max(1, len(transcript(text).encode(errors="replace")))


def _are_independent(dirs: Directions, texts: Stimuli) -> Bool[np.ndarray, " text"]:
    """One negative of each group and of each text, if the direction was not fitted on it."""
    frame, own = (
        texts.frame,
        texts.of_concepts(dirs.concepts[0]) if dirs.concepts[0] in texts.concepts else np.zeros(len(texts), bool),
    )
    positive = frame["positive"].to_numpy()
    is_wrong = own & positive & (own & ~positive).any()
    if dirs.fitted is not None:
        is_wrong = is_wrong | np.array(list(map(dirs.fitted.holds, texts.inputs)))
    blocks = pd.Series(linked(frame.groupby(["concept", "group"], sort=False).ngroup(), frame["text"]))
    chosen = blocks[~is_wrong].sample(frac=1, random_state=0).drop_duplicates().index
    return np.isin(np.arange(len(frame)), chosen)
