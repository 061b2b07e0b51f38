# Defines CTRLFAST_CUDA_BUILD, a digest of all that decides the kernels' speed. Settings tuned for
# one build are not used by another.
file(GLOB digested CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/* ${CMAKE_CURRENT_LIST_DIR}/../common/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${digested})
set(digest "${CMAKE_CUDA_COMPILER_VERSION} ${CTRLFAST_CUDA_ARCHITECTURES} ${CMAKE_BUILD_TYPE}")
string(APPEND digest " ${CTRLFAST_OPTIMIZE_CUDA}")
foreach(source ${digested})
  file(SHA256 ${source} part)
  string(SHA256 digest "${digest}${part}")
endforeach()
string(SUBSTRING ${digest} 0 16 digest)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/device.cu PROPERTIES
                            COMPILE_DEFINITIONS CTRLFAST_CUDA_BUILD="${digest}")
