"""Tables and figures name their profile, and keep users' text as text."""

import csv
import re
import shutil
import subprocess
import warnings
from itertools import combinations
from xml.etree import ElementTree

import matplotlib as mpl
import mistune
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from skimage.color import deltaE_ciede2000, rgb2lab

from spdlib import list_heads
from spdlib.heads import head_class
from spdlib.report import CONTROL, Table, head_colour, literal, save_figure, save_table, use_style

AWKWARD = [
    "two words",
    "crème brûlée",
    "$5 or $6",
    "$a_^$",
    "_a_b_",
    "100% & #1",
    "<b>x</b> &amp;",
    "a|b",
    "=1+2",
    "[a](b) *c* ~~d~~ `e`",
    r"a\b{c}",
    "a--b",
    "-----",
]


@pytest.fixture
def awkward(tmp_path):
    frame = pd.DataFrame({"=name|": AWKWARD, "score": np.arange(len(AWKWARD)) / 7})
    return save_table(frame, "t.1", "demo", tmp_path, caption="$a_%$ <i>.", notes=["b_c $ %"])


def first_column(html):
    return [row[0].text for row in ElementTree.fromstring(f"<x>{html}</x>").iter("tr")]


def from_markdown(table):
    return first_column(mistune.create_markdown(plugins=["table", "math"])(table.markdown()))


def test_text_stays_text_in_markdown_and_html(awkward):
    assert from_markdown(awkward) == ["=name|", *AWKWARD]
    assert first_column(awkward._repr_html_()) == ["=name|", *AWKWARD]


@given(st.text(r"ab1$_%<>|=*`[]()#~!{}^", min_size=1))
def test_any_punctuation_stays_text(text):
    table = Table(pd.DataFrame({"name": [text]}), "")
    assert from_markdown(table) == first_column(table._repr_html_()) == ["name", text]


def test_csv_holds_no_formula_and_says_what_made_it(awkward, tmp_path):
    with (tmp_path / "demo/t.1.csv").open(encoding="utf-8-sig") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["'=name|", "score", "profile", "notes"]
    assert [row[0] for row in rows] == [f"'{t}" if t[0] in "=-" else t for t in AWKWARD]
    assert float(rows[1][1]) == 1 / 7
    assert rows[0][2:] == ["demo", "$a_%$ <i>. Profile: demo. b_c $ %"]


def test_latex_escapes_what_tex_would_act_on(awkward):
    for escaped in [r"\$5 or \$6", r"100\% \& \#1", r"\_a\_b\_", r"cr\`eme", r"\$a\_\%\$"]:
        assert escaped in awkward.latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no TeX")
def test_latex_compiles_with_every_caveat(awkward, tmp_path):
    save_table(pd.DataFrame({"head": list_heads()}), "heads", "demo", tmp_path)
    save_table(pd.DataFrame({"empty": []}), "empty", "demo", tmp_path)
    document = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{t.1.tex}\input{heads}\input{empty}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-draftmode", document]
    run = subprocess.run(command, cwd=tmp_path / "demo", capture_output=True, input=b"")
    assert run.returncode == 0, run.stdout.decode(errors="replace")[-1000:]


def test_a_large_table_is_cut_into_floats_and_loses_no_cell():
    columns = pd.MultiIndex.from_product([list("abcdefg"), ["ours", "paper"]])
    cells = pd.DataFrame(np.arange(1000, 1700).reshape(50, 14), columns=columns).astype(str)
    cells.insert(0, ("name", ""), "row")
    latex = Table(cells, "").latex()
    assert latex.count(r"\begin{table}") == 4 and latex.count("\nrow") == 100
    assert sorted(map(int, re.findall(r"\d{4}", latex))) == list(range(1000, 1700))


def test_a_shown_head_brings_its_caveat(tmp_path, monkeypatch):
    monkeypatch.setattr(head_class("gap"), "caveat", "Our reading.")
    table = save_table(pd.DataFrame({"head": ["gap", "a/my.py:Mine"]}), "t", "demo", tmp_path)
    assert table.cells["head"].tolist() == ["GAP", "my.py:Mine"]
    for suffix in ("csv", "md", "tex"):
        assert "GAP: Our reading." in (tmp_path / f"demo/t.{suffix}").read_text(encoding="utf-8")


def test_figures_name_their_profile_and_are_reproducible(tmp_path):
    with mpl.rc_context():
        use_style()
        for folder, clock in [("a", "0"), ("b", "1000000")]:
            fig = Figure(figsize=(2, 1))
            fig.suptitle(literal("$a_^$"))  # Not valid as mathematics.
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("SOURCE_DATE_EPOCH", clock)
                save_figure(fig, "f.1", "quick", tmp_path / folder, note="$b_^$")
    assert fig.texts[-1].get_text() == literal("Profile: quick. $b_^$")
    for file in ("quick/f.1.png", "quick/f.1.pdf"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_chinese_names_are_drawn_or_spelt_out_but_never_boxes(tmp_path):
    with mpl.rc_context(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        use_style()
        fig = Figure(figsize=(2, 1))
        names = [literal(name) for name in ("猫", "狗", "crème λ")]
        fig.subplots().set_yticks([0, 1, 2], names)
        save_figure(fig, "f", "demo", tmp_path)
    assert names in (["猫", "狗", "crème λ"], ["[U+732B]", "[U+72D7]", "crème λ"])
    assert [("install" in str(warning.message)) for warning in caught] == [True] * (
        names[0] != "猫"
    )


def test_a_legend_under_a_figure_clears_the_axes_and_the_profile_line(tmp_path):
    fig = Figure(figsize=(2, 1), layout="constrained")
    legend = fig.legend(fig.subplots().plot([0, 1]), ["a"], loc="outside lower left")
    overlaps = []

    def measure(event):
        legend_box, line_box = (a.get_window_extent(event.renderer) for a in (legend, *fig.texts))
        overlaps.append(legend_box.overlaps(line_box))
        overlaps.append(legend_box.overlaps(fig.axes[0].get_tightbbox(event.renderer)))

    fig.canvas.mpl_connect("draw_event", measure)
    save_figure(fig, "f", "demo", tmp_path, note="many words " * 9)
    assert overlaps and not any(overlaps)


# Viénot, Brettel and Mollon (1999), on linear RGB.
@pytest.mark.parametrize(
    "vision",
    [
        np.eye(3),
        [[0.112, 0.888, 0], [0.112, 0.888, 0], [0.004, -0.004, 1]],
        [[0.293, 0.707, 0], [0.293, 0.707, 0], [-0.022, 0.022, 1]],
    ],
    ids=["typical", "protanopia", "deuteranopia"],
)
def test_main_heads_stay_apart(vision):
    heads = ["gap", "isqrt_cov", "precision", CONTROL, "isice", "sice"]
    linear = np.array([to_rgb(head_colour(head)) for head in heads]) ** 2.2
    seen = rgb2lab((linear @ np.transpose(vision)).clip(0, 1) ** (1 / 2.2))
    assert min(deltaE_ciede2000(a, b) for a, b in combinations(seen, 2)) > 10


def test_saving_leaves_room_for_a_figures_legend(tmp_path):
    with mpl.rc_context():
        use_style()
        fig = Figure()
        ax = fig.subplots()
        ax.plot([0, 1], label="line")
        legend = fig.legend(loc="outside right center")
        save_figure(fig, "legend", "demo", tmp_path)
        fig.draw_without_rendering()
    assert not legend.get_window_extent().overlaps(ax.get_window_extent())
