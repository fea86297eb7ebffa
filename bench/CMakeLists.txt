add_executable(limits limits.c)
target_compile_definitions(limits PRIVATE MS_CUDA_MODULE="${PROJECT_BINARY_DIR}/libmoonshard_cuda.so")
target_link_libraries(limits PRIVATE moonshard_core)
