# A project of its own, which uses an installed reshard.
cmake_minimum_required(VERSION 3.18)
project(engine LANGUAGES C)

find_package(reshard 0.1 REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)

add_executable(engine engine.c)
target_link_libraries(engine PRIVATE reshard::reshard MPI::MPI_C)
