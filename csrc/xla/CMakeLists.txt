# The XLA FFI handler.
