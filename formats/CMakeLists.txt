pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c>=0.13)

# The built-in families become C strings, so that the program needs no data files.
file(GLOB families CONFIGURE_DEPENDS layout/families/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families})
set(entries "")
foreach(family ${families})
  get_filename_component(name ${family} NAME_WE)
  file(READ ${family} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "    {\"${name}\", \"${bytes}\"},\n")
endforeach()
file(CONFIGURE OUTPUT builtin.c @ONLY CONTENT [[
#include "@CMAKE_CURRENT_SOURCE_DIR@/layout/builtin.h"
const rs_builtin_family rs_builtin_families[] = {
@entries@    {0, 0},
};
]])

file(GLOB sources CONFIGURE_DEPENDS */*.c)
add_library(rs_formats STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/builtin.c)
target_include_directories(rs_formats PUBLIC include)
target_link_libraries(rs_formats PUBLIC rs_kernels PkgConfig::JSON_C)
