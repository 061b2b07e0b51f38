# The real CUDA sources and bindings, compiled for the host. Both modules are named _shim:
# one in the top of the build folder, and one with AddressSanitizer in its asan/.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)

# Under a C++ suffix, because the same files may also be built as CUDA.
foreach(kernel ${kernels})
  get_filename_component(name ${kernel} NAME_WE)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include \"${kernel}\"\n")
  list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
endforeach()

add_library(shim_bindings OBJECT ${PROJECT_SOURCE_DIR}/csrc/bindings.cpp)
target_compile_definitions(shim_bindings PRIVATE CTRLFAST_MODULE=_shim)
target_compile_options(shim_bindings PRIVATE -O0)
target_link_libraries(shim_bindings PRIVATE pybind11::module)

function(add_shim target folder)
  pybind11_add_module(${target} NO_EXTRAS shim.cpp ${sources})
  target_include_directories(${target} BEFORE PRIVATE include)
  # Kernels read arrays as packets. Fibers return on other stacks, which a shadow stack forbids.
  target_compile_options(${target} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing
                         -fno-math-errno -fcf-protection=none ${ARGN})
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_link_libraries(${target} PRIVATE shim_bindings ctrlfast_cpu)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _shim LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

add_shim(_shim ${PROJECT_BINARY_DIR} -O2)

# The tests load the sanitizer's runtime into Python, from the path written here. Stacks are not
# checked, since the sanitizer does not know of the fibers'. Alignment is, as a device would.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so
                  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(EXISTS "${runtime}")
    set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
    add_shim(_shim_asan ${PROJECT_BINARY_DIR}/asan -O1 -g1 ${sanitizers} --param=asan-stack=0
             -fno-sanitize-address-use-after-scope)
    target_include_directories(_shim_asan BEFORE PRIVATE asan)
    target_link_options(_shim_asan PRIVATE ${sanitizers})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/asan/runtime.txt CONTENT "${runtime}")
  endif()
endif()
