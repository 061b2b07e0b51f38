# CTRLFAST_CUDA=FETCH: the nvcc of NVIDIA's wheels, which pyproject.toml adds to the build's needs.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
  OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${toolkit}/bin/nvcc")
  message(FATAL_ERROR "CTRLFAST_CUDA=FETCH found no nvcc of CUDA 13 in this Python. Without build "
                      "isolation, first run: pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'")
endif()
set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
# This nvcc looks for its libraries in lib64, and the wheels put them in lib.
string(APPEND CMAKE_CUDA_FLAGS_INIT " \"-L${toolkit}/lib\"")
link_directories("${toolkit}/lib")
