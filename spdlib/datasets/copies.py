"""Find images that are copies of one another."""

from spdlib.datasets.index import Dataset


def near_copy_groups(dataset: Dataset) -> list[int]:
    """A group number for each training image, counting from 0. Copies share a number."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in dataset.image_hashes(dataset.train)]
