# oneDNN's own CMake package asks for OpenCL's headers on Debian, which we do not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(moonshard_core PRIVATE ${sources})
target_include_directories(moonshard_core SYSTEM PRIVATE "${DNNL_INCLUDE_DIR}")
target_link_libraries(moonshard_core PRIVATE "${DNNL_LIBRARY}")

# vector/ is compiled once for each instruction set, and backend.c picks one at run time.
set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND sets avx2 avx512)
endif()
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
set(MOONSHARD_CPU_KERNEL_SETS ${sets} PARENT_SCOPE)

file(GLOB vector_sources CONFIGURE_DEPENDS vector/*.c)
foreach(set IN LISTS sets)
  add_library(moonshard_${set} OBJECT ${vector_sources})
  target_include_directories(moonshard_${set} PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(moonshard_${set} PRIVATE MS_CPU_SET=${set})
  # Without -fno-trapping-math, a loop that selects between two floats stays scalar.
  target_compile_options(moonshard_${set} PRIVATE -O3 -fno-trapping-math ${flags_${set}})
  target_link_libraries(moonshard_${set} PRIVATE OpenMP::OpenMP_C)
  target_sources(moonshard_core PRIVATE $<TARGET_OBJECTS:moonshard_${set}>)
endforeach()

add_subdirectory("${PROJECT_SOURCE_DIR}/bench" "${PROJECT_BINARY_DIR}/bench")
