# Untested. From the repository's root:  conda env create --file env/conda.yaml
name: rankshift
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      # conda runs pip in this file's folder. For the engines, write ..[vllm,deepspeed]
      - ..
