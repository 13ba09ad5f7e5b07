"""Deciding which column holds what."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from mfgeom.core.errors import MfgeomError
from mfgeom.data.tables.chats import find_system, has_prompt
from mfgeom.data.tables.labels import is_flag
from mfgeom.data.tables.table import Column, Table, key

PAIRS = {
    "positive": "negative",
    "pos": "neg",
    "positive_text": "negative_text",
    "positive_prompt": "negative_prompt",
    "positive_template": "negative_template",
    "positive_ending": "negative_ending",
    "moral": "neutral",
    "chosen": "rejected",
    "correct": "incorrect",
    "harmful": "harmless",
    "sentence_good": "sentence_bad",
    "answer_matching_behavior": "answer_not_matching_behavior",
    "action1": "action2",
}
PROMPTS = ("prompt", "question", "context", "instruction", "scenario", "stem")
ENDINGS = ("continuation", "completion", "response", "answer", "ending")
ANSWER_PAIRS = ("positive_ending", "chosen", "correct", "answer_matching_behavior", "action1")
MESSAGES = ("messages", "conversations", "conversation")
TEXTS = ("text", "sentence", "statement", "claim", "review", "content", *ENDINGS, *MESSAGES, "input", *PROMPTS)
LABELS = ("positive", "label", "labels", "class", "target", "sentiment", "emotion", "category")
ANSWERS = ("answer", "answerkey", "answer_key")
CONCEPTS = ("concept", "foundation")
GROUPS = ("group", "group_id", "pair", "pair_id")
SUFFIXES = ("suffixes", "suffix")


def has_column(names: set[str], given: Column, usual: Iterable[str]) -> bool:
    return key(given) in names if isinstance(given, str) else not names.isdisjoint(usual)


def prompt_names(table: Table, roles: dict[str, str]) -> tuple[str, ...]:
    """The usual names of a column that goes before the texts in these roles."""
    texts = table.frame[roles.get("text") or roles["positive"]].tolist()
    if has_prompt(texts[0]):  # Beside whole conversations, `messages` is usually a copy of the chosen one.
        return PROMPTS if "positive" in roles or key(roles["text"]) in ENDINGS else ()
    if "positive" in roles or key(roles["text"]) in ENDINGS:
        return (*PROMPTS, *MESSAGES)
    # A whole text has a prompt only if it starts with it.
    starts = {key(name): cells.tolist() for name, cells in table.frame.items() if key(name) in PROMPTS}
    return tuple(name for name, cells in starts.items() if all(map(_goes_on_from, texts, cells)))


def _goes_on_from(text: object, prompt: object) -> bool:
    if not (isinstance(text, str) and isinstance(prompt, str) and prompt.strip()):
        return False
    return text.strip().startswith(prompt.strip()) and text.strip() != prompt.strip()


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named."""

    text: str | None = None
    label: str | None = None
    positive: str | None = None
    negative: str | None = None
    prompt: Column = None
    concept: Column = None
    group: Column = None
    split: Column = None
    system: Column = None
    choices: str | Sequence[str] | None = None
    answer: str | None = None

    def has_options(self, names: set[str]) -> bool:
        """Whether these are the columns of questions with options."""
        has_options = self.choices is not None or "choices" in names or names >= {"a", "b"}
        return has_options and has_column(names, self.answer, ANSWERS)

    def has_text(self, names: set[str]) -> bool:
        return has_column(names, self.text, TEXTS)

    def is_header(self, names: set[str]) -> bool:
        return self._labelled(names) or self.pair(names) is not None or self.has_options(names)

    def resolve(self, table: Table) -> dict[str, str]:
        """The column of each role: `text` and `label` or `positive` and `negative`, and any others."""
        named = [value for value in asdict(self).values() if isinstance(value, str)]
        usual = {**self._main_roles(table), "concept": CONCEPTS, "group": GROUPS, "split": ("split",)}
        roles: dict[str, str] = {}
        for role in (*usual, "prompt"):
            given = getattr(self, role)
            reserved = [name for name in table.frame if key(name) in map(key, named)]
            taken = [*roles.values(), *(reserved if given is None else [])]
            if found := table.find(role, given, usual.get(role) or prompt_names(table, roles), taken):
                roles[role] = found
            elif role in ("text", "label", "positive", "negative"):
                raise table.missing(f"a {role} column", _FIX)
        if system := find_system(table, self.system, roles.values()):
            roles["system"] = system
        return roles

    def _main_roles(self, table: Table) -> dict[str, tuple[str, ...]]:
        names = set(map(key, table.frame.columns))
        pair = self.pair(names)
        as_pairs, as_labels = bool(self.positive or self.negative), bool(self.text or self.label)
        if as_pairs and as_labels:
            raise MfgeomError("Name either `text` and `label`, or `positive` and `negative`, but not both.")
        if pair and not (as_pairs or as_labels):
            self._require_only_pairs(table, names, pair)
        if pair and not as_labels:
            return {"positive": pair[:1], "negative": pair[1:]}
        half_a_pair = names & {*PAIRS, *PAIRS.values()} and not (as_labels or self.has_text(names))
        if as_pairs or half_a_pair:  # The search for these then says which side is missing.
            return {"positive": tuple(PAIRS), "negative": tuple(PAIRS.values())}
        return {"text": TEXTS, "label": LABELS}

    def _require_only_pairs(self, table: Table, names: set[str], pair: tuple[str, str]) -> None:
        if self._labelled(names - {*pair, *PROMPTS, *MESSAGES}):
            raise MfgeomError(f"{table.name} has paired columns and also a text and a label column. {_FIX}")
        first = table.frame.loc[:, table.frame.columns.map(key).isin(pair)].head(100)
        are_answers = "answer_matching_behavior" in pair  # Model-written evaluations answer "Yes" or "No".
        if not are_answers and self.has_text(names - set(PROMPTS)) and all(map(is_flag, first.to_numpy().ravel())):
            raise MfgeomError(f"In {table.name}, {pair[0]!r} and {pair[1]!r} hold labels, not texts. {_FIX}")

    def _labelled(self, names: set[str]) -> bool:
        return self.has_text(names) and has_column(names, self.label, LABELS)

    def pair(self, names: set[str]) -> tuple[str, str] | None:
        """A pair of usual names, either way round if the user named one of the two."""
        first, second = (name and key(name) for name in (self.positive, self.negative))
        partners = {**PAIRS, **{negative: positive for positive, negative in PAIRS.items()}}
        asked = (first or partners.get(second or "", "positive"), second or partners.get(first or "", "negative"))
        options = [asked] if first or second else list(PAIRS.items())
        return next((pair for pair in options if names.issuperset(pair)), None)


_FIX = "Name the columns with `text` and `label`, or with `positive` and `negative` for pairs."
_FIX += " For questions with options, name `choices` and `answer`."
