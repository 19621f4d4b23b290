cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES CXX)

option(FOREDRAFT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FOREDRAFT_SELFTEST "Build the stand-alone kernel test instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# A multiply and add that the compiler fused in one loop and not in another would break row invariance.
add_compile_options(-ffp-contract=off -fno-math-errno)
if(FOREDRAFT_SANITIZE)
  add_compile_definitions(FOREDRAFT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_library(runtime STATIC
  csrc/dispatch.cpp csrc/kv_store.cpp csrc/matrix.cpp csrc/memory.cpp csrc/pool.cpp csrc/program.cpp csrc/rows.cpp
  csrc/scan_plan.cpp csrc/ops/attention.cpp csrc/ops/experts.cpp csrc/ops/linear.cpp csrc/ops/pointwise.cpp
  csrc/ops/recurrent.cpp)
target_include_directories(runtime PUBLIC csrc)
target_compile_options(runtime PRIVATE -Wall -Wextra)
target_link_libraries(runtime PUBLIC Threads::Threads)

# Only the kernels get an instruction set's flags, so the module loads on any CPU.
function(add_kernels name)
  add_library(${name} OBJECT csrc/kernels/kernels.cpp)
  target_compile_options(${name} PRIVATE -Wall -Wextra -DFOREDRAFT_ISA=${name} ${ARGN})
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

# The portable kernels seldom run, and take three times as long to compile at -O3.
add_kernels(portable -DFOREDRAFT_PORTABLE $<$<NOT:$<BOOL:${FOREDRAFT_SANITIZE}>>:-O2>)
if(processor MATCHES "x86_64|amd64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2_flags})
  add_kernels(avxvnni ${avx2_flags} -mavxvnni)
  add_kernels(avx512 ${avx512_flags})
  add_kernels(avx512vnni ${avx512_flags} -mavx512vnni)
elseif(processor MATCHES "aarch64|arm64")
  add_kernels(neon)
  add_kernels(neondot -march=armv8.2-a+dotprod)
  add_kernels(neoni8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(FOREDRAFT_SELFTEST)
  add_executable(selftest tests/native/selftest.cpp)
  target_link_libraries(selftest PRIVATE runtime)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI csrc/bindings.cpp csrc/trees.cpp csrc/verification.cpp)
  set_source_files_properties(csrc/trees.cpp csrc/verification.cpp
    PROPERTIES COMPILE_OPTIONS "-O2;-Wall;-Wextra")  # not nanobind's -Os
  target_link_libraries(_native PRIVATE runtime)
  install(TARGETS _native LIBRARY DESTINATION foredraft/ops)
endif()
