"""Judge results against published numbers, cell by cell and claim by claim.

`results` are frames from `load_results`, and `score` is one of their columns. A margin is in
points of accuracy.
"""

from dataclasses import dataclass

import pandas as pd

from spdlib.report.results import METHOD

REPRODUCED, NOT_REPRODUCED = "reproduced", "not reproduced"
NOT_RUN, STAND_IN = "not run", "not the papers' experiment"
SETTING = ["dataset", "backbone"]


@dataclass(frozen=True)
class Finding:
    """A claim's published and measured gain, and on how many of its settings it was measured."""

    published: float
    ours: float
    finished: int
    settings: int
    verdict: str


def judge_cells(results: pd.DataFrame, score: str, published: str, margin: float) -> pd.DataFrame:
    """A row for each cell with a number in the column `published`, with `ours` and a `verdict`.

    A cell is reproduced if the mean of its finished seeds is within `margin` of that number. One
    that is too high is not: that points to another experiment, or to a leak.
    """
    cells = results.dropna(subset=published).groupby(["dataset", *METHOD], sort=False)
    table = cells.agg(
        published=(published, "first"),
        ours=(score, "mean"),
        seeds=(score, "count"),
        quoted=("quoted", "any"),
        comparable=("comparable", "all"),
    )

    def verdict(ours: float, theirs: float, comparable: bool) -> str:
        if pd.isna(ours) or not comparable:
            return NOT_RUN if pd.isna(ours) else STAND_IN
        if round(abs(ours - theirs), 6) <= margin:
            return REPRODUCED
        return f"{NOT_REPRODUCED}: {'higher' if ours > theirs else 'lower'}"

    return table.assign(verdict=[*map(verdict, table.ours, table.published, table.comparable)])


def judge_claim(
    method: pd.DataFrame, baseline: pd.DataFrame, score: str, margin: float, no_loss: bool = False
) -> Finding:
    """Whether `method` gains over `baseline` what was published, on average over their settings.

    The claim is reproduced if our gain falls short of the published one by at most `margin`, and
    is positive where that is. With `no_loss` the claim is a gain of 0, and needs no published
    numbers. There is no verdict until every setting has run, since the first to finish are no fair
    sample.
    """
    ours, theirs = (
        rows.groupby(SETTING).agg(
            score=(score, "mean"),
            published=("paper_top1", "mean"),
            comparable=("comparable", "all"),
        )
        for rows in (method, baseline)
    )
    ours, theirs = ours.align(theirs, join="inner", axis=0)
    gains, printed = ours.score - theirs.score, (ours.published - theirs.published).dropna()
    if len(printed) and not no_loss:
        # A setting with no published number must not dilute those that have one.
        gains = gains[printed.index]
    published, gain = printed.mean(), gains.mean()
    expected = 0.0 if no_loss else round(published, 6)
    if gains.count() == 0:
        verdict = NOT_RUN
    elif pd.isna(expected) or not (ours.comparable & theirs.comparable)[gains.index].all():
        verdict = STAND_IN
    elif gains.isna().any():
        verdict = "unfinished"
    elif round(expected - gain, 6) <= margin and (round(gain, 6) > 0 or expected <= 0):
        verdict = REPRODUCED
    else:
        verdict = NOT_REPRODUCED
    return Finding(published, gain, int(gains.count()), len(gains), verdict)
