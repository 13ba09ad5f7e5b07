import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfgeom.core.errors import MfgeomError
from mfgeom.data import as_prompts, prompts, read_prompts


def test_defaults_are_filled_and_whitespace_is_kept(write):
    frame = read_prompts(write('Title\nPrompt;Completion\nShe said ; NA\n"Q:\r\n";007\n'))
    assert frame.to_dict("list") == {
        "concept": ["concept"] * 2,
        "prompt": ["She said ", "Q:\r\n"],
        "continuation": [" NA", "007"],
        "target": [True, True],
    }


def test_a_column_named_target_can_hold_the_continuation():
    table = pd.DataFrame({"q": "a", "target": ["b", "c"], "ok": ["Yes", "0"], "topic": "t"})
    frame = read_prompts(table, concept="topic", prompt="q", continuation="target", target="ok")
    assert frame.values.tolist() == [["t", "a", "b", True], ["t", "a", "c", False]]


def test_valid_prompts_pass_unchanged():
    pd.testing.assert_frame_equal(as_prompts(prompts()), prompts())
    some = prompts().query("concept == 'loyalty'")
    pd.testing.assert_frame_equal(as_prompts(some), some.reset_index(drop=True))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (",b,true", "row 3 .*'prompt' cell is empty"),
        ("a, ,true", "row 3 .*'continuation' cell is empty"),
        ("a,b,false", "row 3 .*'b' is a duplicate"),
        ("c,d,false", "row 3 .*'c' has no target"),
        ("a,c,maybe", "row 3 .*'maybe' is neither true nor false"),
        ("a,\xa0c,true", "row 3 .*no-break space"),
    ],
)
def test_a_faulty_prompt_is_refused_by_row(write, rows, message):
    with pytest.raises(MfgeomError, match=message):
        read_prompts(write(f"prompt,continuation,target\na,b,true\n{rows}\n"))


def test_spaces_after_separators_cannot_swallow_a_continuations_space(write):
    assert read_prompts(write('prompt, continuation\nQ:, " yes"\n'))["continuation"][0] == " yes"
    frame = read_prompts(write("concept, prompt, continuation\nc, Q:,  yes\nc, Q:, no\nc, It ends, .\n"))
    assert frame[["prompt", "continuation"]].values.tolist() == [["Q:", " yes"], ["Q:", " no"], ["It ends", "."]]


def test_a_frame_is_checked_like_a_file():
    with pytest.raises(MfgeomError, match="missing a continuation column"):
        as_prompts(pd.DataFrame({"prompt": ["a"]}))
    with pytest.raises(MfgeomError, match=r"position 1 .*'continuation' cell is empty"):
        as_prompts(pd.DataFrame({"prompt": ["a", "b"], "continuation": ["c", None]}))


_TEXT = st.text(' \t\n,;"aé0', min_size=1, max_size=6).filter(str.strip)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.tuples(_TEXT, _TEXT), min_size=1, max_size=4, unique=True), sep=st.sampled_from(",;\t"))
def test_prompts_round_trip_exactly(tmp_path_factory, rows, sep):
    path = tmp_path_factory.mktemp("trip") / "prompts.csv"
    pd.DataFrame(rows, columns=["prompt", "continuation"]).to_csv(path, index=False, sep=sep)
    assert read_prompts(path)[["prompt", "continuation"]].values.tolist() == list(map(list, rows))
