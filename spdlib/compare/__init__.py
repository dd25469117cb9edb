"""Find the best head for a user's images. Notebook 11_your_images tells the story."""

from spdlib.compare.comparison import Comparison
from spdlib.compare.outcome import Outcome
from spdlib.compare.ranking import Candidate, Ranking

__all__ = ["Candidate", "Comparison", "Outcome", "Ranking"]
