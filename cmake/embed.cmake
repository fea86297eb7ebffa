# Builds lua/, recipes/ and argparse into the binary. Sets embedded_source, which defines what src/bind/embedded.h
# declares.

find_file(ARGPARSE_LUA argparse.lua PATHS /usr/share/lua /usr/local/share/lua PATH_SUFFIXES 5.4 5.3 5.1 REQUIRED)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/lua" "${PROJECT_SOURCE_DIR}/lua/*")
file(GLOB recipes CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/recipes/*.lua")

macro(embed name path)
  string(MAKE_C_IDENTIFIER "ms_text_${name}" symbol)
  string(APPEND texts "TEXT(${symbol}, \"${path}\");\n")
  string(APPEND entries "    {\"${name}\", ${symbol}},\n")
  list(APPEND embedded_paths "${path}")
endmacro()

embed(argparse.lua "${ARGPARSE_LUA}")
foreach(module IN LISTS modules)
  embed("${module}" "${PROJECT_SOURCE_DIR}/lua/${module}")
endforeach()
foreach(recipe IN LISTS recipes)
  embed("${recipe}" "${PROJECT_SOURCE_DIR}/${recipe}")
endforeach()

set(embedded_source "${PROJECT_BINARY_DIR}/embedded.c")
configure_file("${CMAKE_CURRENT_LIST_DIR}/embedded.c.in" "${embedded_source}" @ONLY)
set_source_files_properties("${embedded_source}" PROPERTIES OBJECT_DEPENDS "${embedded_paths}")
