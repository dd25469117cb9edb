"""A summary that stands at the top of a notebook, although its sentences are found further down."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from IPython.display import DisplayHandle, Markdown, display

from spdlib.report.intervals import Interval
from spdlib.report.names import output_stem
from spdlib.report.tables import markdown_text


class Summary:
    """Make it in the cell under which it should appear. All of its text is plain text."""

    def __init__(self) -> None:
        self.sentences: dict[str, list[str]] = defaultdict(list)
        self._place = DisplayHandle()
        self._place.display(Markdown("*The summary appears here once the last cell has run.*"))

    def say(self, question: str, sentence: str) -> None:
        """Show a sentence under the running cell, and keep it for the summary."""
        self.sentences[question].append(sentence)
        display(Markdown(f"> {markdown_text(sentence)}"))

    def save(self, name: str, profile: str, figures_dir: str | Path, notes: Iterable[str]) -> None:
        """Fill in the summary, and write it to <figures_dir>/<profile>/<name>.md."""
        parts = [
            f"**{markdown_text(question)}**\n\n" + "\n".join(f"- {markdown_text(s)}" for s in found)
            for question, found in self.sentences.items()
        ]
        parts.append(markdown_text(" ".join([f"Profile: {profile}.", *notes])))
        text = "\n\n".join(parts) + "\n"
        Path(f"{output_stem(name, profile, figures_dir)}.md").write_text(text, encoding="utf-8")
        self._place.update(Markdown(text))


def points(difference: Interval) -> str:
    """A difference with its interval, as in "+1.2 (-0.3 to +2.7)"."""
    return f"{difference.mean:+z.1f} ({difference.low:+.1f} to {difference.high:+.1f})"
