cmake_minimum_required(VERSION 3.18)
project(hyperacc LANGUAGES NONE)

# Goes to site-packages, in editable installs too.
install(FILES hyperacc_startup.pth DESTINATION .)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR MSVC)
  message(WARNING "No GCC or Clang found: hyperacc will run its PyTorch references on CPU.")
  return()
endif()
enable_language(CXX)
include(CheckCXXCompilerFlag)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS csrc/*.cpp csrc/*.h)

# hyperacc/hardware/native.py computes the same digest to notice a stale build in a checkout.
set(digests "")
foreach(path IN LISTS hashed)
  file(SHA256 ${path} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 source_hash "${digests}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hashed})

set_source_files_properties(csrc/core/runtime.cpp PROPERTIES COMPILE_DEFINITIONS HA_SOURCE_HASH="${source_hash}")

set(HYPERACC_SANITIZE OFF CACHE BOOL "Build with AddressSanitizer and UBSan")

function(add_kernels name)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE -O3 -fno-math-errno -fno-exceptions -Wall ${ARGN})
  if(HYPERACC_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${name} PRIVATE -O2 -g1 ${sanitizers} -fno-sanitize=vptr)
    target_link_options(${name} PRIVATE ${sanitizers})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION hyperacc/_native)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Spelled out because -march=x86-64-v3 needs GCC 11.
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_kernels(avx2 ${avx2})
  check_cxx_compiler_flag(-mavx512vl has_avx512)
  if(has_avx512)
    add_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endif()
