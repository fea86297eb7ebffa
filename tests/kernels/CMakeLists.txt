file(GLOB sources CONFIGURE_DEPENDS conformance/*.c)
add_executable(kernel_conformance ${sources})
target_link_libraries(kernel_conformance PRIVATE moonshard_core)

add_executable(cpu_backend_test cpu_backend.c)
target_link_libraries(cpu_backend_test PRIVATE moonshard_core)

foreach(set IN LISTS MOONSHARD_CPU_KERNEL_SETS)
  add_test(NAME kernels.${set} COMMAND kernel_conformance cpu ${set})
  list(APPEND tests kernels.${set})
endforeach()
# The narrower sets also take the path of a processor without bf16 instructions.
set(narrow ${tests})
list(REMOVE_ITEM narrow kernels.avx512)
set_tests_properties(${narrow} PROPERTIES ENVIRONMENT DNNL_MAX_CPU_ISA=AVX2)

add_test(NAME kernels.cuda COMMAND kernel_conformance cuda "${PROJECT_BINARY_DIR}/libmoonshard_cuda.so")
add_test(NAME kernels.cpu_backend COMMAND cpu_backend_test)
set_tests_properties(${tests} kernels.cuda kernels.cpu_backend PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
