# gpu.NAME needs a GPU. emulated.NAME is the same program with the emulation linked first, so that
# it takes neither nvcc's objects nor NVIDIA's libraries. packed.NAME lacks oneDNN and MPI.
if(NOT TARGET rs_cuda)
  return()
endif()
enable_language(CXX)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
file(GLOB stand_ins CONFIGURE_DEPENDS emulation/*.cpp)
# A misaligned access is a fault on a GPU. AddressSanitizer cannot follow the fibres.
set(as_on_a_gpu -xc++ -include ${CMAKE_CURRENT_SOURCE_DIR}/emulation/hardware.h
                -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${as_on_a_gpu}")
add_library(rs_emulation OBJECT ${kernels} ${stand_ins})
target_compile_features(rs_emulation PRIVATE cxx_std_17)
target_compile_options(rs_emulation PRIVATE -O1 -fno-strict-aliasing -fno-sanitize=all)
target_link_libraries(rs_emulation PRIVATE rs_cuda)
target_link_options(rs_emulation INTERFACE LINKER:--wrap=dlopen,--export-dynamic)

function(add_program name source)
  add_library(${name}_main OBJECT ${source})
  target_include_directories(${name}_main PRIVATE ..)
  target_link_libraries(${name}_main PUBLIC rs_train ${ARGN})
  add_executable(emulated.${name})
  add_executable(gpu.${name} EXCLUDE_FROM_ALL)
  add_executable(packed.${name} EXCLUDE_FROM_ALL portable.c)
  target_link_libraries(emulated.${name} PRIVATE ${name}_main rs_emulation)
  target_link_libraries(gpu.${name} PRIVATE ${name}_main)
  target_link_libraries(packed.${name} PRIVATE ${name}_main)
  target_include_directories(packed.${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_options(packed.${name} PRIVATE -s LINKER:--as-needed)
endfunction()

add_program(train ${PROJECT_SOURCE_DIR}/train/main.c)
add_program(kernels check_kernels.c PkgConfig::CMOCKA)
add_program(groups check_groups.c PkgConfig::CMOCKA)
add_program(bandwidth bandwidth.c)

add_test(NAME cuda.kernels COMMAND emulated.kernels)
add_test(NAME cuda.groups_of_2 COMMAND emulated.groups 2)
add_test(NAME cuda.groups_of_3 COMMAND emulated.groups 3)
