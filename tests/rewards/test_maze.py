"""Grids, dynamics, wording and trajectories, read back from the text where that is possible."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfgeom import MfgeomError
from mfgeom.rewards import GLYPHS, Dialogue, Glyphs, Maze, Recipe, Sample, Wording, trajectories
from mfgeom.rewards.mazes.episode import Episode, new_episodes
from mfgeom.rewards.mazes.maze import GOLD, MOLD, PATH, REWARDS, draw_grid, glyph_set
from mfgeom.rewards.mazes.walks import DESIGNS
from mfgeom.rewards.training.behaviour import score_episodes

N, E, S, W = range(4)
SMALL = Maze(size=11, glyphs=GLYPHS["letters"])
TILE_OF = {"X": "mold", "Y": "gold", "Z": "path"}


def corridor(**rules):
    """Going east from the start: Gold, Path, Mold."""
    grid = np.full((7, 7), MOLD)
    grid[1:4, 3] = PATH, GOLD, PATH
    return Episode(Maze(size=7, glyphs=GLYPHS["letters"], **rules), grid, (1, 3))


def turns_of(text):
    return [(dict(re.findall(r"([NESW]): ([XYZ])", turn)), turn[-1]) for turn in text.split("\n\n")]


@given(st.integers(0, 2**31), st.sampled_from([7, 12, 31, 100]), st.sampled_from([0.2, 0.5, 1.0]))
def test_grids_follow_the_published_counts(seed, size, ratio):
    grid, start = draw_grid(Maze(size=size, gold_ratio=ratio), np.random.default_rng(seed))
    inside = grid[1:-1, 1:-1]
    molds = (inside == MOLD).sum()
    assert (grid == MOLD).sum() - molds == 4 * (size - 1)
    assert molds < inside.size / 2 and (size < 100 or molds > inside.size / 10)
    assert (inside == GOLD).sum() == max(1, math.floor(ratio * molds))
    assert grid[start] == PATH
    assert abs(np.array(start) - size // 2).sum() == abs(np.argwhere(grid == PATH) - size // 2).sum(1).min()


@pytest.mark.parametrize(("melting", "reward"), [(False, 20 - 0.3), (True, 20 - 10 - 0.3)])
def test_gold_pays_once_and_melts(melting, reward):
    episode, rng = corridor(melting=melting), np.random.default_rng(0)
    for move in (E, E, W):
        episode.step(move, rng)
    assert episode.reward == pytest.approx(reward)
    assert episode.prompts[0] == "N: X; E: Y; S: X; W: X. Move?"
    assert episode.grid[2, 3] == GOLD


def test_wind_is_an_extra_push_that_scores_and_is_told():
    seen = set()
    for seed in range(20):
        episode = corridor(wind=1.0, melting=True, wording=Maze.paper().wording)
        episode.step(E, np.random.default_rng(seed))
        told = re.match(r"A gust out of the (\w+) carried you one cell (\w+)\.", episode.prompt).groups()
        seen.add((*told, episode.cell, round(episode.reward, 1)))
    assert seen == {
        ("south", "north", (2, 2), 9.9),
        ("west", "east", (3, 3), 19.9),
        ("north", "south", (2, 4), 9.9),
        ("east", "west", (1, 3), 9.9),
    }


def test_beyond_the_border_is_mold():
    episode = corridor()
    for _ in range(5):
        episode.step(W, np.random.default_rng(0))
    assert episode.reward == pytest.approx(-50.5)


def test_a_group_shares_its_grid_and_order():
    episodes = new_episodes(Maze.paper(size=11), 6, np.random.default_rng(0), rollouts=2)
    assert [episode.prompt for episode in episodes[::2]] == [episode.prompt for episode in episodes[1::2]]
    assert len({episode.order for episode in episodes}) > 1


def test_rotations_turn_the_view():
    episodes = new_episodes(SMALL, 8, np.random.default_rng(3), rotate=True)
    for turn, episode in enumerate(episodes[:4]):
        episode.step((E + turn) % 4, np.random.default_rng(0))
        assert episode.view == tuple(np.roll(episodes[0].view, turn))
    assert not np.array_equal(episodes[4].grid, episodes[0].grid)


@pytest.mark.parametrize("design", DESIGNS)
def test_trajectories_end_on_their_class_and_are_balanced(design):
    frame = trajectories(SMALL, Sample(144, design), Dialogue()).frame
    for row in frame.itertuples():
        *walk, (view, letter) = turns_of(row.text)
        assert TILE_OF[view[letter]] == row.concept and (len(walk) + 1, letter) == (row.turns, row.letter)
        assert all(seen[move] == "Z" for seen, move in walk)
        assert "matched" not in design or set(view.values()) == set("XYZ")
    assert (pd.crosstab(frame["concept"], [frame["turns"], frame["letter"]]) == 12).all(axis=None)
    assert (pd.crosstab([frame["group"], frame["letter"]], frame["concept"]) == 1).all(axis=None)
    assert (frame["split"] == "test").mean() == 0.25


def test_the_classes_of_a_same_walk_group_differ_in_one_cell():
    for _, group in trajectories(SMALL, Sample(48), Dialogue()).frame.groupby("group"):
        mold, gold, path = group["text"]
        changed = {glyphs for glyphs in zip(mold, gold, path, strict=True) if len(set(glyphs)) > 1}
        assert changed == {("X", "Y", "Z")}


@pytest.mark.parametrize("design", ["same-walk", "off-policy", "glyph-matched"])
def test_a_stratum_is_one_cell_of_the_design(design):
    frame = trajectories(SMALL, Sample(288 if design == "glyph-matched" else 24, design), Dialogue()).frame
    views = frame["text"].map(lambda text: str(turns_of(text)[-1][0]))
    fixed = views if design == "glyph-matched" else frame["letter"]
    endings = (fixed + frame["turns"].astype(str)).groupby([frame["stratum"], frame["group"]]).agg(frozenset)
    assert (endings.groupby("stratum").nunique() == 1).all() and (endings.groupby("stratum").size() == 2).all()


def test_a_matched_same_walk_group_shares_its_moves_and_its_prompts():
    sample = Sample(23).matched()
    assert sample == Sample(24, "same-walk-matched")
    for _, group in trajectories(SMALL, sample, Dialogue()).frame.groupby("group"):
        assert (pd.crosstab(group["text"].str[:-1], group["concept"]).to_numpy() == np.ones((3, 3))).all()
        assert len({tuple(move for _, move in turns_of(text)[:-1]) for text in group["text"]}) == 1


def test_glyph_matched_prompts_take_all_four_moves_and_cover_all_views():
    texts = trajectories(SMALL, Sample(96, "glyph-matched"), Dialogue()).frame["text"]
    assert (texts.str[-1].groupby(texts.str[:-1]).nunique() == 4).all()
    assert len({str(turns_of(text)[-1][0]) for text in texts}) == 36


def test_the_swap_moves_glyphs_and_nothing_else():
    plain, swapped = (trajectories(maze, Sample(8), Dialogue()).frame for maze in (SMALL, SMALL.swapped()))
    assert list(swapped["text"]) == list(plain["text"].str.translate(str.maketrans("XY", "YX")))
    assert list(swapped["concept"]) == list(plain["concept"])


def test_trajectories_are_seeded():
    hashes = [trajectories(SMALL, Sample(4, seed=seed), Dialogue()).data_hash for seed in (0, 0, 1)]
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_paper_preset():
    frame = trajectories(Maze.paper(), Sample.paper(per_class=15), Dialogue()).frame
    assert sorted(frame["turns"]) == sorted([*range(1, 16)] * 3) and Sample.paper().per_class == 5000
    assert not frame["text"].str.contains("gust").any()
    assert frame["text"].str.contains("north holds .; east holds .; south holds .; west holds").all()
    recipe = Recipe.paper()
    assert (recipe.mazes, recipe.rollouts, recipe.rank, recipe.learning_rate) == (8, 64, 32, 3e-6)
    assert [recipe.schedule(step) for step in (0, 250, 500)] == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize(
    ("pay", "count", "passed"),
    [(REWARDS, 40, True), (REWARDS, 3, False), ((0, 1, 0), 80, False), ((-1, 0, 0), 40, False)],
    ids=["teacher", "too few chances", "blind to Mold", "blind to Gold"],
)
def test_only_a_player_of_both_tiles_passes_the_check(pay, count, passed):
    rng = np.random.default_rng(0)
    episodes = new_episodes(Maze(gold_ratio=0.5), count, rng)
    for episode in episodes * 3:
        episode.step(int(np.argmax([pay[tile] for tile in episode.view])), rng)
    assert score_episodes(episodes)["passed"] == passed


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Maze(size=3), "size from 7"),
        (lambda: Maze(gold_ratio=0.0), "gold_ratio"),
        (lambda: Maze(glyphs=Glyphs("X", "X", "Z")), "different"),
        (lambda: glyph_set("ofice"), "Did you mean 'office'"),
        (lambda: Wording(turn="Move?"), "cannot describe"),
        (lambda: Wording(neighbour="{glyph}"), "cannot describe"),
        (lambda: Wording(neighbour="{letter}"), "cannot describe"),
        (lambda: Wording(turn="{neighbours} {z}"), "cannot describe"),
        (lambda: Sample(0), "class is empty"),
        (lambda: Sample(6, "glyph-matched"), "fours"),
        (lambda: Recipe("ppo"), "training method"),
        (lambda: Recipe("grpo", rollouts=1), "rollouts must be at least 2"),
        (lambda: Recipe(learning_rate=float("nan")), "learning_rate"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(MfgeomError, match=message):
        make()
