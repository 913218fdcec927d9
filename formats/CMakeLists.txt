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

option(RESHARD_HDF5 "Read and write the hdf5 format, if the HDF5 library is found" ON)
if(RESHARD_HDF5)
  find_package(HDF5 1.10.5 QUIET COMPONENTS C)
  find_package(ZLIB QUIET)
endif()

file(GLOB sources CONFIGURE_DEPENDS */*.c)
set(has_hdf5 OFF)
if(RESHARD_HDF5 AND HDF5_FOUND AND ZLIB_FOUND)
  set(has_hdf5 ON)
else()
  message(NOTICE "Building without HDF5 (1.10.5 or later, with zlib): format hdf5 is refused")
  list(FILTER sources EXCLUDE REGEX "/formats/hdf5/[a-z_]+\\.c$")
  list(APPEND sources hdf5/format.c)
endif()
add_library(rs_formats STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/builtin.c)
target_include_directories(rs_formats PUBLIC include)
target_link_libraries(rs_formats PUBLIC rs_kernels PkgConfig::JSON_C)
if(has_hdf5)
  target_compile_definitions(rs_formats PRIVATE RS_HAVE_HDF5)
  target_include_directories(rs_formats SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
  target_link_libraries(rs_formats PRIVATE ${HDF5_C_LIBRARIES} ZLIB::ZLIB)
endif()
