"""The table style: one table as CSV, Markdown, LaTeX and HTML, in each of which text stays text."""

import html
import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler
from pylatexenc.latexencode import unicode_to_latex

from spdlib.heads import head_class, list_heads
from spdlib.report.names import head_and_options, head_label, output_stem
from spdlib.store import spreadsheet_text

_ROWS_PER_PAGE = 40
_GROUPS_PER_PAGE = 4
_TEX_COLUMNS = {"number": "r", "name": "l", "prose": r"p{0.6\linewidth}"}
_HTML_COLUMNS = {
    "number": "text-align: right",
    "name": "text-align: left",
    "prose": "text-align: left; white-space: normal; min-width: 20em",
}


@dataclass(frozen=True)
class Table:
    """Cells as text, under one or two rows of headings. A notebook shows it as HTML."""

    cells: pd.DataFrame
    caption: str
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        cells = self.cells.map(markdown_text)
        cells.columns = [markdown_text(heading) for heading in _flat_headings(cells)]
        sides = ["right" if kind == "number" else "left" for kind in self._kinds()]
        sides = sides if len(cells) else []
        table = cells.to_markdown(index=False, disable_numparse=True, colalign=sides)
        table = re.sub(r"(?<=[|:])-{4,}(?=:?\|)", "---", re.sub(" +", " ", table))  # no padding
        notes = "\n".join(f"- {markdown_text(note)}" for note in self.notes)
        return "\n\n".join([markdown_text(self.caption), table, notes]).strip() + "\n"

    def latex(self) -> str:
        """As many floats as keep the type legible, with the notes under the last."""
        lines = [r"% Needs \usepackage{booktabs,graphicx} and \usepackage[T1]{fontenc}."]
        parts = self._parts()
        for number, part in enumerate(parts, 1):
            lines += [
                r"\begin{table}[htbp]\centering\footnotesize\setlength{\tabcolsep}{4pt}",
                rf"\caption{{{_latex(self.caption) if number == 1 else 'Continued.'}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                Table(part, "")._tabular() + "}",
            ]
            if number == len(parts):
                lines.append(r"\par\smallskip\raggedright\scriptsize")
                lines += [rf"{_latex(note)}\par" for note in self.notes]
            lines.append(r"\end{table}")
        return "\n".join(lines) + "\n"

    def _repr_html_(self) -> str:
        styles = [
            {"selector": f"td.col{number}", "props": _HTML_COLUMNS[kind]}
            for number, kind in enumerate(self._kinds())
        ]
        styles.append({"selector": "th", "props": "text-align: center"})
        body = self._styler(html.escape).set_table_styles(styles).to_html()
        notes = "<br>".join(map(html.escape, self.notes))
        # The classes keep MathJax, versions 2 and 3, away from dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self.caption)}</p>'
            f'<div style="overflow-x: auto; white-space: nowrap">{body}</div>'
            f"<p><small>{notes}</small></p></div>"
        )

    def __repr__(self) -> str:
        return self.markdown()

    def _parts(self) -> list[pd.DataFrame]:
        """The cells in page-sized parts. Columns that are in no group are repeated in each."""
        panels = [self.cells]
        if self.cells.columns.nlevels == 2:
            keys = [group for group, heading in self.cells.columns if not heading]
            groups = list(self.cells.columns.unique(0).drop(keys))
            panels = [self.cells[keys + some] for some in _chunks(groups, _GROUPS_PER_PAGE)]
        return [rows for panel in panels for rows in _chunks(panel, _ROWS_PER_PAGE)]

    def _tabular(self) -> str:
        columns = "".join(_TEX_COLUMNS[kind] for kind in self._kinds())
        tabular = self._styler(_latex).to_latex(
            column_format=columns, hrules=True, multicol_align="c"
        )
        return tabular.strip()

    def _styler(self, escape: Callable[[str], str]) -> Styler:
        name = f"{zlib.crc32(self.cells.to_csv().encode()):x}"  # pandas would draw one at random
        styler = Styler(self.cells.reset_index(drop=True), uuid=name, cell_ids=False).hide()
        return styler.format(escape).format_index(lambda text: escape(str(text)), axis="columns")

    def _kinds(self) -> list[str]:
        """Whether each column holds numbers, names, or prose that needs line breaks."""
        kinds = []
        for _, column in self.cells.items():
            if column.str.fullmatch(r"([-+−]?\d[^a-df-zA-Z]*|not run|–)?").all():
                kinds.append("number")
            else:
                kinds.append("prose" if column.str.len().max() > 60 else "name")
        return kinds


def save_table(
    frame: pd.DataFrame,
    name: str,
    profile: str,
    figures_dir: str | Path,
    *,
    caption: str = "",
    notes: Iterable[str] = (),
    heads: Iterable[str] = (),
) -> Table:
    """Write <figures_dir>/<profile>/<name>.csv, .md and .tex, and return the table to show.

    Everything is plain text and is escaped here. A named index becomes the first columns, and
    columns may have two levels. A column called "head" holds the library's names: they are shown
    as labels. Their caveats, and those of `heads`, become footnotes. The CSV keeps numbers
    unrounded, and has the profile, the caption and the notes in its last two columns.
    """
    frame = frame.reset_index(drop=not any(frame.index.names))
    if frame.columns.empty:
        frame = pd.DataFrame(columns=["No rows"])
    heads = list(heads)
    for position, heading in enumerate(_flat_headings(frame)):
        if heading.lower() == "head":
            heads += list(frame.iloc[:, position])
            frame.isetitem(position, frame.iloc[:, position].map(head_label))
    caption = f"{caption} Profile: {profile}.".strip()
    notes = list(dict.fromkeys(filter(None, [*notes, *caveats(heads)])))
    table = Table(frame.astype(object).map(_text).astype(str), caption, notes)

    sheet = frame.set_axis(_flat_headings(frame), axis="columns")
    sheet = sheet.reindex(range(max(len(sheet), 1)))  # A row for the notes, even with no others.
    sheet = sheet.assign(profile=profile, notes=pd.Series([" ".join([caption, *notes])]))
    sheet = sheet.astype(object).map(spreadsheet_text).rename(columns=spreadsheet_text)
    stem = output_stem(name, profile, figures_dir)
    # Without the byte-order mark, Excel garbles accents.
    sheet.to_csv(f"{stem}.csv", index=False, encoding="utf-8-sig", lineterminator="\n")
    Path(f"{stem}.md").write_text(table.markdown(), encoding="utf-8")
    Path(f"{stem}.tex").write_text(table.latex(), encoding="utf-8")
    return table


def caveats(heads: Iterable[str]) -> list[str]:
    """The footnotes of the registered ones among `heads`. A user's file is not executed."""
    named = [head_and_options(head) for head in dict.fromkeys(heads)]
    known = [(head, options) for head, options in named if head in list_heads()]
    return [note for head, options in known for note in head_class(head).footnotes(options)]


def markdown_text(text: str) -> str:
    """`text` on one line, with what Markdown, HTML or MathJax would act on escaped."""
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))


def _chunks(items: Any, size: int) -> list[Any]:
    """`items` in the fewest slices of about equal length, none longer than `size`; at least one."""
    count = max(1, math.ceil(len(items) / size))
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def _latex(text: str) -> str:
    latex = unicode_to_latex(" ".join(text.split()), unknown_char_warning=False)
    # Two hyphens would become a dash, and a row's leading [ or * an option of the line break.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", latex)


def _text(value: object) -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def _flat_headings(frame: pd.DataFrame) -> list[str]:
    levels = [heading if isinstance(heading, tuple) else (heading,) for heading in frame.columns]
    return [" ".join(map(str, parts)).strip() for parts in levels]
