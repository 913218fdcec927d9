# The built-in families become C strings, so that the program needs no data files.
file(GLOB families CONFIGURE_DEPENDS family/builtin/*.json)
set(entries "")
foreach(family ${families})
  get_filename_component(name ${family} NAME_WE)
  read_as_c_string(bytes ${family})
  string(APPEND entries "    {\"${name}\", \"${bytes}\"},\n")
endforeach()
read_as_c_string(classes ${CMAKE_CURRENT_SOURCE_DIR}/family/data/classes.json)
read_as_c_string(fp8_layers ${CMAKE_CURRENT_SOURCE_DIR}/family/data/fp8_layers.json)

# Each list of names becomes a C array.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS family/data/names.json)
file(READ family/data/names.json names)
string(REGEX REPLACE "[{}]" "" names "${names}")
string(REGEX REPLACE "\"([a-z0-9_]+)\": \\[([^]]*)\\],?"
  "const char *const rs_known_\\1[] = {\\2, 0};" names "${names}")

file(CONFIGURE OUTPUT builtin.c @ONLY CONTENT [[
#include "@CMAKE_CURRENT_SOURCE_DIR@/family/builtin.h"
#include "family/known_names.h"
@names@
const char rs_builtin_classes[] = "@classes@";
const char rs_builtin_fp8_layers[] = "@fp8_layers@";
const rs_builtin_family rs_builtin_families[] = {
@entries@    {0, 0},
};
]])

file(GLOB sources CONFIGURE_DEPENDS */*.c)
if(NOT has_hdf5)
  list(FILTER sources EXCLUDE REGEX "/formats/hdf5/[a-z_]+\\.c$")
  list(APPEND sources hdf5/format.c)
endif()
if(has_s3)
  list(FILTER sources EXCLUDE REGEX "/formats/store/no_s3\\.c$")
else()
  list(FILTER sources EXCLUDE REGEX "/formats/store/s3_[a-z]+\\.c$")
endif()
add_library(rs_formats STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/builtin.c)
target_include_directories(rs_formats PUBLIC include)
target_link_libraries(rs_formats PUBLIC rs_kernels PkgConfig::JSON_C PRIVATE PkgConfig::YAML)
if(has_s3)
  target_include_directories(rs_formats SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
  target_link_libraries(rs_formats PRIVATE PkgConfig::EXPAT ${CMAKE_DL_LIBS})
endif()
if(has_hdf5)
  target_compile_definitions(rs_formats PRIVATE RS_HAVE_HDF5)
  target_include_directories(rs_formats SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
  target_link_libraries(rs_formats PRIVATE ${HDF5_C_LIBRARIES} ZLIB::ZLIB)
endif()
