# Python and the compiler, for users without root. ffnflow itself comes from pip:
#   conda env create -f environment.yaml && conda activate ffnflow
#   pip install . && ffnflow add-horovod
name: ffnflow
channels: [conda-forge, nodefaults]
dependencies: [python=3.11, pip, make, gxx=12]
