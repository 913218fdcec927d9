# The CPU as a training device. The converter links none of this.
file(GLOB sources CONFIGURE_DEPENDS *.c)
file(GLOB vector_sources CONFIGURE_DEPENDS vector/*.c)
add_library(rs_cpu STATIC ${sources})
target_include_directories(rs_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(rs_cpu PUBLIC rs_kernels PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_C)

# The vector kernels are compiled once for each instruction set, and chosen at run time.
function(add_kernel_set name)
  add_library(rs_cpu_${name} OBJECT ${vector_sources})
  target_compile_definitions(rs_cpu_${name} PRIVATE RS_KERNEL_SET=${name})
  target_compile_options(rs_cpu_${name} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(rs_cpu_${name} PRIVATE rs_kernels OpenMP::OpenMP_C)
  target_sources(rs_cpu PRIVATE $<TARGET_OBJECTS:rs_cpu_${name}>)
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma)
  add_kernel_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  target_sources(rs_cpu_avx2 PRIVATE x86/multiply.c)
  target_sources(rs_cpu_avx512 PRIVATE x86/multiply.c)
endif()
