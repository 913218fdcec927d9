cmake_minimum_required(VERSION 3.18)
project(reshard VERSION 0.1.0 LANGUAGES C
  DESCRIPTION "Convert sharded training checkpoints, bit for bit")

option(RESHARD_TESTS "Build the tests, if cmocka is found" ON)
option(RESHARD_TRAINER "Build reshard-train, if oneDNN and MPI are found" ON)
option(RESHARD_ISAL "Compute checksums with ISA-L if it is found, and not with zlib" ON)
option(RESHARD_HDF5 "Read and write the hdf5 format, if the HDF5 library is found" ON)
option(RESHARD_S3 "Read and write s3://, if libcurl and expat are found" ON)
option(RESHARD_WERROR "Treat warnings as errors" OFF)
set(RESHARD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
# Contraction would make floating-point results depend on the CPU.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off)
if(RESHARD_WERROR)
  add_compile_options(-Werror)
endif()
if(RESHARD_SANITIZE)
  add_compile_options(-fsanitize=${RESHARD_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${RESHARD_SANITIZE})
endif()

include(reshard/packaging/Dependencies.cmake)
include(reshard/packaging/Embed.cmake)

# The programs land in the top of the build folder, where reshard/ would take the program's name.
add_subdirectory(kernels objects/kernels)
if(RESHARD_SANITIZE)
  add_compile_options(-O1) # builds much sooner, and only the kernels need to be fast
endif()
add_subdirectory(formats objects/formats)
add_subdirectory(reshard objects/reshard)
# These three go into libreshard, which exports only what reshard.h declares.
set_target_properties(rs_kernels rs_formats rs_reshard PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  C_VISIBILITY_PRESET hidden)
if(RESHARD_TRAINER)
  add_subdirectory(train objects/train)
endif()

add_subdirectory(reshard/packaging objects/packaging)

if(RESHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
