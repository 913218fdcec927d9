# libreshard, and all that is installed. Component "system" is `cmake --install` and the .deb;
# component "wheel" is what pyproject.toml adds to the Python package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME system)

# ---- The library. ----

add_library(libreshard SHARED $<TARGET_OBJECTS:rs_reshard>)
target_link_libraries(libreshard PRIVATE rs_formats)
target_link_options(libreshard PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libreshard.map)
set_target_properties(libreshard PROPERTIES
  OUTPUT_NAME reshard
  EXPORT_NAME reshard
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libreshard.map)

set(programs "")
foreach(program reshard reshard-mpi reshard-train)
  if(TARGET ${program})
    list(APPEND programs ${program})
  endif()
endforeach()
# On a cluster, HDF5, MPI and the rest are seldom where the loader looks. Built files get the
# installed search path at once: CMake would otherwise pad theirs with an empty entry, which makes
# the loader take libraries from the working folder.
set_target_properties(libreshard ${programs} PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON
  BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS libreshard EXPORT reshard INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ../include/reshard.h ${PROJECT_SOURCE_DIR}/kernels/include/reshard_status.h
        TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/reshard)
install(EXPORT reshard NAMESPACE reshard:: FILE reshardConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(reshardConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/reshardConfigVersion.cmake DESTINATION ${package_folder})

# Paths are relative to the file itself, since `cmake --install --prefix` comes later.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT reshard.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@

Name: reshard
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lreshard
]])
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/reshard.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# ---- The programs, their man pages and completion, and the manual. ----

install(TARGETS ${programs})

if(NOT CMAKE_CROSSCOMPILING)
  set(man ${CMAKE_INSTALL_MANDIR}/man1)
  set(bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
  set(zsh ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
  install(SCRIPT Generate.cmake)
  foreach(name ${programs})
    # reshard-mpi has reshard's options, but would start MPI to print them.
    string(REPLACE "-mpi" "" program ${name})
    set(source "${name} [[$<TARGET_FILE:${program}>]]")
    install(CODE "
      install_generated(man ${source} [[${man}/${name}.1]])
      install_generated(bash ${source} [[${bash}/${name}]])
      install_generated(zsh ${source} [[${zsh}/_${name}]])")
  endforeach()
endif()

install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ../example TYPE DOC)

# ---- The wheel. ----

if(NOT SKBUILD_SCRIPTS_DIR)
  set(SKBUILD_SCRIPTS_DIR bin)
endif()
install(FILES $<TARGET_FILE:libreshard> DESTINATION reshard RENAME libreshard.so
        COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS reshard DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel EXCLUDE_FROM_ALL)

# ---- The .deb. ----

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_CONTACT "The reshard project" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION
    "Changes a checkpoint's topology or framework offline, with its optimizer state.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
if(NOT programs STREQUAL "reshard")
  list(APPEND recommended openmpi-bin)
endif()
if(has_s3)
  list(APPEND recommended "libcurl4 (>= 7.87)" ca-certificates)
endif()
list(JOIN recommended ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
include(CPack)
