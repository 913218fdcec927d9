read_as_c_string(html ${CMAKE_CURRENT_SOURCE_DIR}/page/page.html)
read_as_c_string(js ${CMAKE_CURRENT_SOURCE_DIR}/page/page.js)
file(CONFIGURE OUTPUT page_files.c @ONLY CONTENT [[
#include "page/page.h"
const char rs_page_html[] = "@html@";
const char rs_page_js[] = "@js@";
]])

file(GLOB sources CONFIGURE_DEPENDS engine/*.c api/*.c page/*.c)
add_library(rs_reshard STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/page_files.c)
target_include_directories(rs_reshard PUBLIC include PRIVATE .)
target_compile_definitions(rs_reshard PRIVATE RESHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(rs_reshard PUBLIC rs_formats)

file(GLOB sources CONFIGURE_DEPENDS cli/*.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
add_library(rs_command_line STATIC ${sources})
target_include_directories(rs_command_line PRIVATE .)
target_link_libraries(rs_command_line PUBLIC rs_reshard)
# pip hides what a build prints, so --version repeats it.
set(lines "")
foreach(lack ${built_without})
  string(APPEND lines "built without ${lack}\\n")
endforeach()
target_compile_definitions(rs_command_line PRIVATE "RESHARD_BUILT_WITHOUT=\"${lines}\"")

add_executable(reshard cli/main.c)
target_link_libraries(reshard PRIVATE rs_command_line)
set_target_properties(reshard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

option(RESHARD_MPI "Build reshard-mpi, if MPI is found" ON)
if(RESHARD_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(RESHARD_MPI AND MPI_C_FOUND)
  add_executable(reshard-mpi mpi/main.c mpi/transport.c)
  target_include_directories(reshard-mpi PRIVATE .)
  target_link_libraries(reshard-mpi PRIVATE rs_command_line MPI::MPI_C)
  set_target_properties(reshard-mpi PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
elseif(RESHARD_MPI)
  message(NOTICE "Building without reshard-mpi, which needs MPI (libopenmpi-dev)")
endif()
