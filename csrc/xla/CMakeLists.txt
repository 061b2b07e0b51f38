# The XLA FFI handlers. They need nothing of JAX's, so every build has them unless told otherwise.
option(CTRLFAST_XLA "Compile the handlers through which JAX calls the kernels" ON)

if(CTRLFAST_XLA)
  add_library(ctrlfast_xla OBJECT call.cpp handlers.cpp)
  target_link_libraries(_native PRIVATE ctrlfast_xla)
endif()
