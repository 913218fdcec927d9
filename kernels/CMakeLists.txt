file(GLOB sources CONFIGURE_DEPENDS base/*.c copy/*.c)
add_library(rs_kernels STATIC ${sources})
target_include_directories(rs_kernels PUBLIC include)
target_link_libraries(rs_kernels PUBLIC m Threads::Threads)
