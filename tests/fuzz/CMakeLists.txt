# Each NAME.c here defines LLVMFuzzerTestOneInput and has a corpus in corpus/NAME/.
#
# Any build replays the corpus, as the test fuzz.NAME. To fuzz:
#   CC=clang cmake -S . -B build-fuzz -G Ninja -DMOONSHARD_SANITIZE=ON -DMOONSHARD_FUZZ=ON -DMOONSHARD_CUDA=OFF
#   ninja -C build-fuzz fuzz_NAME
#   mkdir found && build-fuzz/tests/fuzz/fuzz_NAME -max_total_time=600 found tests/fuzz/corpus/NAME
option(MOONSHARD_FUZZ "Link the fuzz targets with libFuzzer (needs clang)" OFF)
if(MOONSHARD_FUZZ)
  if(NOT CMAKE_C_COMPILER_ID MATCHES "Clang")
    message(FATAL_ERROR "MOONSHARD_FUZZ needs clang: configure a new build folder with CC=clang")
  endif()
  target_compile_options(moonshard_core PRIVATE -fsanitize=fuzzer-no-link)
  target_link_options(moonshard_core INTERFACE -fsanitize=fuzzer-no-link)
endif()

file(GLOB targets CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS targets)
  get_filename_component(name "${source}" NAME_WE)
  add_executable(fuzz_${name} "${source}")
  target_link_libraries(fuzz_${name} PRIVATE moonshard_core)
  if(MOONSHARD_FUZZ)
    target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${name} PRIVATE support/replay.c)
  endif()
  file(GLOB corpus CONFIGURE_DEPENDS corpus/${name}/*)
  if(NOT corpus)
    message(FATAL_ERROR "tests/fuzz/${name}.c has no files in tests/fuzz/corpus/${name}/")
  endif()
  add_test(NAME fuzz.${name} COMMAND fuzz_${name} ${corpus})
  set_tests_properties(fuzz.${name} PROPERTIES TIMEOUT 60 LABELS fuzz)
endforeach()
