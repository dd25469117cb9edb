from spdlib.datasets.official import split_folders as split_folders  # until grid has switched
