"""Find the best classifier for a user's images. Notebook 11_your_images tells the story.

`comparison` makes the runs, `ranking` orders them on held-out images, `outcome` describes the
chosen one on the test images, and `suspects` looks for wrong labels. `plots` and `files` serve
the notebook's output.
"""

from spdlib.compare.comparison import Comparison
from spdlib.compare.outcome import Outcome
from spdlib.compare.ranking import Candidate, Ranking

__all__ = ["Candidate", "Comparison", "Outcome", "Ranking"]
