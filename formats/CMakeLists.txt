pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c>=0.13)

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_library(rs_formats STATIC ${sources})
target_include_directories(rs_formats PUBLIC include)
target_link_libraries(rs_formats PUBLIC rs_kernels PkgConfig::JSON_C)
