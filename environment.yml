# conda env create -f environment.yml
# Everything comes from pip: conda's onnx does not import beside pip's ONNX Runtime.
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - jupyterlab
      - numpy
      - "onnxruntime-gpu; (sys_platform == 'linux' and platform_machine == 'x86_64') or (sys_platform == 'win32' and platform_machine == 'AMD64')"
      - "onnxruntime; (sys_platform != 'linux' or platform_machine != 'x86_64') and (sys_platform != 'win32' or platform_machine != 'AMD64')"
      - onnx
      - matplotlib
      - pandas
      - nbval
      - ipywidgets
      - -e .[lab]
