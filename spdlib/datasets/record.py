from spdlib.datasets.catalog import Counts as Counts  # until grid imports it from the package
