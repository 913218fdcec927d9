# The GPU as a training device. The converter links none of this.
if(RESHARD_SANITIZE)
  set(by_default OFF) # the driver and AddressSanitizer want the same addresses
else()
  set(by_default ON)
endif()
option(RESHARD_CUDA "Build --device cuda, if the CUDA toolkit and NCCL are found" ${by_default})
set(RESHARD_CUDA_CODE "sm_80,sm_90,compute_80" CACHE STRING "What nvcc makes of the kernels")
if(NOT RESHARD_CUDA)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT (CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cublas
        AND NCCL_INCLUDE_DIR))
  message(NOTICE "Building without --device cuda, which needs CUDA 12 or later, cuBLAS and NCCL")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
file(GLOB kernels CONFIGURE_DEPENDS *.cu)
file(GLOB headers CONFIGURE_DEPENDS *.h *.cuh ../include/*.h ../include/*/*.h)

# One pass of the front end serves all architectures, and its PTX serves later ones. Contraction
# would make bits depend on how a function is inlined.
set(flags -std=c++17 -O3 --fmad=false --gpu-architecture=compute_80
          --gpu-code=${RESHARD_CUDA_CODE} -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
          -Xcompiler=-fPIC,-Wall,-Wextra,-fno-exceptions,-fno-threadsafe-statics
          -I${PROJECT_SOURCE_DIR}/kernels/include)
if(RESHARD_WERROR)
  list(APPEND flags --Werror=all-warnings)
endif()
# CMake's own CUDA language would have to be enabled for the whole project.
foreach(kernel ${kernels})
  get_filename_component(name ${kernel} NAME_WE)
  add_custom_command(OUTPUT ${name}.o
    COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE} ${flags}
            -c ${kernel} -o ${name}.o
    DEPENDS ${kernel} ${headers}
    VERBATIM)
  list(APPEND sources ${name}.o)
endforeach()

# The static runtime looks for the driver only when it is called.
get_target_property(runtime CUDA::cudart_static IMPORTED_LOCATION)
add_library(rs_cuda STATIC ${sources})
target_include_directories(rs_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_compile_definitions(rs_cuda PRIVATE RS_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(rs_cuda PUBLIC rs_kernels ${runtime} ${CMAKE_DL_LIBS} rt)
