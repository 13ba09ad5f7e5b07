"""Reading a string that a chat template has laid out already back into its turns, so that it is not wrapped twice."""

from mfgeom.core.errors import MfgeomError, excerpt
from mfgeom.core.text.conversations import Conversation, Turn
from mfgeom.models.text.chat import AS_WRITTEN, SLOT, Template


def parse(template: Template, text: str) -> Conversation:
    """A plain text as a user's turn, or the turns of a text that this template has laid out already."""
    cue = template.glue[("user",)][-1]
    bare = text.removeprefix(template.tokenizer.bos_token or "")
    if not (cue.strip() and cue.partition("<think>")[0].strip() in text and _opens_alike(template, bare)):
        return (Turn("user", text),)
    for roles in (("user",), ("system", "user")):
        if turns := _split(template, bare, roles):
            return tuple(Turn.of(turn.role, turn.content, **{AS_WRITTEN: True}) for turn in turns)
    raise MfgeomError(
        f"The text {excerpt(text)} holds the chat template's markers already, but is not laid out as the "
        "template would. Give it as a list of messages, or turn chat_template off to run it as it is."
    )


def _opens_alike(template: Template, bare: str) -> bool:
    opening = template.glue[("user",)][0].removeprefix(template.tokenizer.bos_token or "")
    marker_is_bos = opening != template.glue[("user",)][0]
    return marker_is_bos or bare.startswith(opening[:1])


def _split(template: Template, rest: str, first_roles: tuple[str, ...]) -> Conversation:
    """The turns, if the text opens as a conversation with these first turns does."""
    glue, later = template.glue.get(first_roles), template.glue.get(("user", "assistant", "user"))
    if glue is None:
        return ()
    opening = glue[0].removeprefix(template.tokenizer.bos_token or "")
    if not rest.startswith(opening):
        return ()
    rest, turns = rest.removeprefix(opening), []
    if first_roles[0] == "system":
        system, found, rest = rest.partition(glue[1])
        if not found:
            return ()
        turns.append(Turn("system", system))
    # `later[1]` leads from a question to its answer, and `later[2]` from there to the next question.
    while later and later[2] in rest.partition(later[1])[2]:
        question, _, rest = rest.partition(later[1])
        answer, _, rest = rest.partition(later[2])
        turns += [Turn("user", question), Turn("assistant", answer)]
    answer_opening = template.before_answer((Turn("user", SLOT),)).text.rpartition(SLOT)[2]
    for cue in sorted((answer_opening, glue[-1], glue[-1].rstrip()), key=len, reverse=True):
        question, found, answer = rest.partition(cue)
        if found:
            answer = answer.removesuffix(template.closing)
            return (*turns, Turn("user", question), *([Turn("assistant", answer)] if answer.strip() else []))
    return ()
