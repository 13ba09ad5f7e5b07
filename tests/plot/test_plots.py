from itertools import pairwise

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import mfgeom as mg
from mfgeom.plot.style import COLOURS
from tests import tiny


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_lines_show_the_values_and_every_name_as_text():
    names = ["_hidden", "$x^$", "a" * 100]
    values = xr.DataArray(np.arange(6.0).reshape(2, 3), {"layer": [4, 9], "concept": names}, name="accuracy")
    ax = mg.plot.lines(values)
    ax.figure.canvas.draw()
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[4, i], [9, i + 3]] for i in range(3)]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels[:2] == ["_hidden", r"\$x^\$"] and "\u2026" in labels[2]


def test_a_matrix_and_a_tree_show_their_results(dirs):
    cosines = mg.cosine(dirs).sel(layer=2)
    ax = mg.plot.cosine_matrix(cosines)
    assert np.array_equal(ax.images[0].get_array(), cosines) and len(ax.texts) == 36
    tree = mg.dendrogram(cosines)
    ax = mg.plot.dendrogram(tree)
    leaves = [label.get_text() for label in ax.get_yticklabels()]
    assert [max(line.get_xdata()) for line in ax.lines] == tree["linkage"].sel(field="height").values.tolist()
    assert {leaves[int(y)] for y in ax.lines[0].get_ydata()} == set(mg.clade_names(tree)[0])
    with pytest.raises(mg.MfgeomError, match="two dimensions"):
        mg.plot.cosine_matrix(mg.cosine(dirs))


def test_dose_response_shows_each_concept_in_order_of_dose(model, dirs):
    effects = mg.steering.sweep(
        model, dirs, mg.data.prompts()[::1].groupby("concept").head(6), layers=[1, 2], doses=[0.2, 0.1], controls=0
    )
    summary = mg.steering.specificity(effects)
    ax = mg.plot.dose_response(summary, layer=2)
    assert ax.lines[1].get_ydata().tolist() == [
        0,
        *summary["specificity"].sel(layer=2, concept="fairness", dose=[0.1, 0.2]).values,
    ]


@pytest.mark.parametrize("prompts_kl", [0.1, 3, 20, 60])
def test_the_labels_of_a_kl_axis_do_not_touch(model, dirs, prompts_kl):
    task = mg.Judged(tiny.TEXTS, lambda _, replies: map(len, replies), samples=2, max_new_tokens=2)
    effects = mg.steering.sweep(model, dirs.select("care"), task, layers=[1], doses=[-1, 0, 1], controls=0)
    summary = mg.steering.specificity(effects)
    summary["kl"] = 2.2 * abs(summary["dose"]).broadcast_like(summary["kl"])
    prompt = xr.Dataset({"effect": ("item", [1.0, 2.0]), "kl": ("item", [prompts_kl] * 2)})
    ax = mg.plot.dose_response(summary, beside={"prompt": prompt}, ax=pyplot.subplots(figsize=(3, 2.5))[1])
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) >= 4 and all(right.x0 - left.x1 > 2 for left, right in pairwise(boxes))


def test_one_concepts_slopes_name_both_bands(model, dirs):
    found = mg.steering.slopes(model, dirs.select("care"), mg.data.prompts()[:8], controls=40)
    key = mg.plot.slope_map(mg.steering.specificity(found)).get_legend()
    assert [text.get_text() for text in key.get_texts()][1:3] == ["its 95% interval", "random directions"]


def test_the_token_view_follows_the_projection_and_escapes_its_text(model, dirs):
    texts = [tiny.TEXTS[0], "<script>"]
    projection = mg.token_projection(model, dirs, texts, layers=[2]).sel(layer=2, concept="care")
    pooled = mg.project(dirs, mg.capture(model, texts)).sel(layer=2, concept="care") + float(dirs.bias[2, 0])
    assert projection.groupby("source").mean().values == pytest.approx(pooled.values, abs=1e-4)
    page = mg.plot.tokens(projection)._repr_html_()
    assert (
        page.count("<span") == projection.size and "&lt;" in page and f'title="{projection.max().item():+.3g}"' in page
    )


def test_one_outlier_does_not_set_the_token_views_scale():
    coords = {"token": ("row", list("abcde")), "source": ("row", [0] * 5)}
    assert "red is +10 or more" in mg.plot.tokens(xr.DataArray([1.0, -2, 2, 3, -500], coords, ["row"]))
    assert "red is +4 or more" in mg.plot.tokens(xr.DataArray([1.0, -2, 2, 3, -4], coords, ["row"]))


def test_a_line_without_values_is_left_out_of_the_key():
    values = xr.DataArray([[np.nan, 1], [np.nan, 2]], {"layer": [0, 1], "concept": ["empty", "full"]})
    ax = mg.plot.lines(values)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["full"]
    assert ax.get_legend().get_lines()[0].get_color() == ax.lines[1].get_color()


def test_a_role_has_one_colour_and_no_concept_gets_it():
    values = xr.DataArray(np.ones((2, 8)), {"layer": [0, 1], "concept": list("abcdefgh")})
    assert not {line.get_color() for line in mg.plot.lines(values).lines} & set(COLOURS.values())
    roles = ["control", "observed", "control"]
    drawn = mg.plot.lines(values[:, :3], roles=roles).lines
    assert [line.get_color() for line in drawn] == [COLOURS[role] for role in roles]
    assert drawn[0].get_linestyle() != drawn[2].get_linestyle()
    with pytest.raises(mg.MfgeomError, match="one role for each"):
        mg.plot.dots(values, "layer", roles=roles)


def test_core_types_have_short_safe_displays(acts, dirs):
    stimuli = mg.Stimuli(acts.stimuli.frame.assign(concept="<b>" + acts.stimuli.frame["concept"]))
    assert "&lt;b&gt;care" in stimuli._repr_html_() and "<b>" not in stimuli._repr_html_()
    assert "[4, 480, 32]" in acts._repr_html_() and "mean_diff" in dirs._repr_html_()
    assert all(len(repr(item)) < 400 and "sanctity" in repr(item) for item in (stimuli, acts, dirs))
