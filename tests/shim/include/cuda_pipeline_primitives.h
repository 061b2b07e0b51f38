// Asynchronous copies. The target is poisoned at once, and filled only when the thread waits.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* to_shared, const void* from_global, std::size_t bytes);
void __pipeline_commit();
void __pipeline_wait_prior(std::size_t groups);
