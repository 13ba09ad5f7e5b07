"""From prompts with two answers to one row an answer, with an `item` and a `target`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.text.conversations import Exchange, Text, transcript
from mfgeom.data.tables import chats
from mfgeom.data.tables.chats import Content
from mfgeom.data.tables.table import Table, numbered

_SET_HERE = ("prompt", "continuation", "target", "item", "weight", "bias_weight", "per_token", "messages")


def from_pairs(table: Table, roles: dict[str, str]) -> Table:
    """One item for each record. A record may list several answers on a side."""
    kept = table.others([roles[role] for role in ("prompt", "positive", "negative") if role in roles], _SET_HERE)
    kept["item"] = np.arange(len(kept))
    sides = [_answers(table, roles, side).assign(target=side == "positive") for side in ("positive", "negative")]
    rows = pd.concat(sides).join(kept).sort_values("item", kind="stable")
    places, rows = rows.index, rows.reset_index(drop=True)
    answers = replace(table, frame=rows, locate=lambda row: table.locate(places[row]), padded=False)

    asked = rows["prompt"].map(transcript)
    differs = asked != asked.groupby(rows["item"]).transform("first")
    problem = "follows other turns than the record's first answer does. Two answers need one prompt."
    answers.refuse(differs, rows["continuation"].rename(roles["negative"]), problem)
    return answers


def from_stimuli(stimuli: Stimuli) -> Table:
    """One item for each pair. Without pairs, one for each prompt."""
    frame = stimuli.frame
    prompts, answers = zip(*map(_prompt_and_answer, stimuli.inputs), strict=True)
    units = frame.filter(["concept", "group", "pair"] if stimuli.paired else ["concept"])
    units = units.assign(prompt=[transcript(prompt) for prompt in prompts])
    items = units.groupby(list(units), sort=False, dropna=False).ngroup()
    has_one_class = frame["positive"].groupby(items).transform("nunique") == 1
    if has_one_class.any():
        text = frame["text"][has_one_class].iloc[0]
        raise MfgeomError(f"No row of the other class has the prompt of {excerpt(text)}, so it is not a choice.")
    table = numbered(frame, "the stimuli", "the row at position")
    rows = table.others(["text", "positive", "prompt", "messages"], _SET_HERE).assign(
        prompt=chats.series(prompts, items), continuation=list(answers), target=frame["positive"], item=items
    )
    return replace(table, frame=rows.sort_values("item", kind="stable"))


def _answers(table: Table, roles: dict[str, str], side: str) -> pd.DataFrame:
    """The `prompt` and `continuation` of each answer on one side, under its record's index."""
    own, records = table.exploded(roles[side], table.frame[roles[side]].astype(object).map(chats.as_list))
    endings = chats.contents(own, roles[side], verbatim=None)
    if "prompt" in roles:
        parts = chats.each_row(own, _after_prompt, endings, chats.contents(own, roles["prompt"], verbatim=None))
    else:
        parts = chats.each_row(own, _last_reply, endings.map(chats.from_dialogue))
    rows = pd.DataFrame({"prompt": parts.str[0], "continuation": parts.str[1]})
    return rows.set_axis(records)


def _after_prompt(ending: Content, prompt: Content) -> tuple[Content, str]:
    if not (isinstance(ending, str) and isinstance(prompt, str)):
        return _last_reply(chats.reply_to(ending, prompt))
    if ending.startswith(prompt) and ending.removeprefix(prompt).strip():
        ending = ending.removeprefix(prompt)
    return prompt, chats.join(prompt, ending).removeprefix(prompt)


def _last_reply(text: Content) -> tuple[Content, str]:
    if isinstance(text, str):
        raise MfgeomError("has no prompt to follow. Add a `prompt` column, or name it with `prompt`.")
    if len(text) < 2 or text[-1].role != "assistant":
        raise MfgeomError("does not end with the assistant's reply to a prompt, so it has no answer to score.")
    return text[:-1], text[-1].content


def _prompt_and_answer(text: Text) -> tuple[Content, str]:
    if isinstance(text, Exchange):
        return text.prompt, text.ending
    try:
        return _last_reply(text)
    except MfgeomError as error:
        raise MfgeomError(
            f"The text {excerpt(transcript(text))} is not a prompt with an answer, so these stimuli make no task. "
            "Read them with a `prompt` column, or as conversations that end with the assistant's reply."
        ) from error
