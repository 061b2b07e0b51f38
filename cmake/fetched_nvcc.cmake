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
# This nvcc looks for its libraries in lib64, and the wheels put them in lib. CMake's tests of the
# compiler learn that from the environment, since no quoting of -L suits both old CMakes and spaces.
string(JOIN ":" library_path "${toolkit}/lib" $ENV{LIBRARY_PATH})
set(ENV{LIBRARY_PATH} "${library_path}")
target_link_directories(_native PRIVATE "${toolkit}/lib")
