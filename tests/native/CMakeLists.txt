# The C++ core with threads for ranks, and no Python. test_native.py builds and runs it.
cmake_minimum_required(VERSION 3.24)
project(tpcomm_native LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "What -fsanitize= takes")
set(CMAKE_CXX_STANDARD 17)
set(TPCOMM_PYTHON OFF)
set(ENV{TPCOMM_CUDA} 0)

if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SANITIZE})
endif()
add_subdirectory(../.. tpcomm EXCLUDE_FROM_ALL)
if(NOT SANITIZE)
  target_compile_options(tpcomm_PORTABLE PRIVATE -O2)  # from here on, GCC fuses multiplies and adds
endif()

add_executable(native collectives.cpp faults.cpp interpose.cpp kernels.cpp main.cpp values.cpp)
target_link_libraries(native PRIVATE tpcomm_cpu)
target_compile_options(native PRIVATE -Wall -Wextra -O0)
set_source_files_properties(values.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=all")

# Most of the build would otherwise go on reading the standard library's headers.
set_target_properties(native PROPERTIES UNITY_BUILD ON)
target_precompile_headers(tpcomm_cpu PRIVATE <algorithm> <chrono> <functional> <map> <memory> <mutex>
                          <sstream>)

target_link_options(native PRIVATE LINKER:--wrap=syscall)
if(SANITIZE STREQUAL thread)
  foreach(symbol mmap munmap __tsan_atomic64_load __tsan_atomic64_store)
    target_link_options(native PRIVATE LINKER:--wrap=${symbol})
  endforeach()
endif()
