# conda env create -f environment.yml && conda activate spdlib && make demo
# With this environment active, make installs the packages of pyproject.toml into it.
name: spdlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - make
variables:
  SPDLIB_CONDA: "1"
