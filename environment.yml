# conda env create -f environment.yml
# The dependencies (torch, torchvision, jupyterlab and the rest) are listed once, in pyproject.toml.
name: fsslab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --editable .[dev]
