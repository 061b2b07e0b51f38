cmake_minimum_required(VERSION 3.24...4.1)
project(ctrlfast LANGUAGES CXX)

set(CTRLFAST_CUDA AUTO CACHE STRING "Compile the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set(CTRLFAST_CUDA_ARCHITECTURES "75;80;90;100;120" CACHE STRING "GPU architectures to compile for")
option(CTRLFAST_WERROR "Treat compiler warnings as errors" OFF)
option(CTRLFAST_SHIM "Also build the CUDA sources for the host, for the tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${CTRLFAST_WERROR})
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(ctrlfast_cpu STATIC ${cpu_sources})
target_compile_options(ctrlfast_cpu PRIVATE -fno-math-errno)
target_link_libraries(ctrlfast_cpu PUBLIC Threads::Threads)

# The SIMD kernels, once per instruction set. csrc/cpu/dispatch.cpp picks one at run time.
function(add_instruction_set name)
  add_library(ctrlfast_${name} OBJECT csrc/cpu/simd/table.cpp)
  target_compile_definitions(ctrlfast_${name} PRIVATE CF_ISA=${name})
  target_compile_options(ctrlfast_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(ctrlfast_cpu PRIVATE $<TARGET_OBJECTS:ctrlfast_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(baseline)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mf16c
                      -mtune=skylake-avx512 -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_native PRIVATE ctrlfast_cpu)

string(TOUPPER "${CTRLFAST_CUDA}" with_cuda)
if(with_cuda STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(with_cuda "${CMAKE_CUDA_COMPILER}")
endif()

if(with_cuda)
  enable_language(CUDA)
  # Machine code for each architecture, and PTX of the last for later GPUs. Blackwell needs CUDA 12.8.
  set(architectures ${CTRLFAST_CUDA_ARCHITECTURES})
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    list(REMOVE_ITEM architectures 100 120)
  endif()
  list(POP_BACK architectures newest)
  list(TRANSFORM architectures APPEND -real REGEX "^[0-9]+$")
  list(APPEND architectures ${newest})
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  target_sources(_native PRIVATE ${cuda_sources})
  include(csrc/cuda/build_id.cmake)
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                        CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
else()
  target_sources(_native PRIVATE csrc/cuda/no_cuda.cpp)
endif()

add_subdirectory(csrc/xla)

install(TARGETS _native DESTINATION ctrlfast)

if(CTRLFAST_SHIM)
  add_subdirectory(tests/shim)
endif()
