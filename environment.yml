# In a clone: conda env create -f environment.yml && conda activate workbench && workbench lab
# For NVRTC, CUDA's headers and a GPU, which have no build for macOS, add
# `conda install -c conda-forge cuda-bindings cuda-pathfinder cuda-cudart-dev cuda-cccl cuda-crt cupy`.
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cloudpickle>=3.0
  - filelock>=3.13
  - ipywidgets>=8.0
  - jupyterlab>=4.2
  - matplotlib-base>=3.9
  - ml_dtypes>=0.5
  - numpy>=2.0
  - optuna>=4.0,<6
  - pandas>=2.2.2
  - platformdirs>=4.0
  - pygments>=2.17
  - scikit-learn>=1.5
  - scipy>=1.13
  - sympy>=1.13
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - pip
  - pip:
      - --editable .[isl]
