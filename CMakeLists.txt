# The kernels as a library with no torch and no Python. setup.py builds the PyTorch extension.
cmake_minimum_required(VERSION 3.25)
project(nvfp4_gemv LANGUAGES CXX CUDA)

set(NVFP4_GEMV_ARCHS "" CACHE STRING "Some of 80;90a;100f;110f;120f (default: all but 110f)")
set(CUTLASS_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/third_party/cutlass/include"
    CACHE PATH "CUTLASS 4.2's include folder, needed for 100f")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(CUDAToolkit 12.1 REQUIRED)

set(archs ${NVFP4_GEMV_ARCHS})
if(NOT archs)
  set(archs 80 90a)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
    list(APPEND archs 100f 120f)
  else()
    message(WARNING "Leaving out sm_100f and sm_120f: they need nvcc 12.9")
  endif()
endif()

add_library(nvfp4_kernels STATIC)
add_library(nvfp4::kernels ALIAS nvfp4_kernels)
target_include_directories(nvfp4_kernels PUBLIC csrc)
target_link_libraries(nvfp4_kernels PUBLIC CUDA::cudart_static)
target_compile_options(nvfp4_kernels PRIVATE --expt-relaxed-constexpr)
# Each folder names its own targets, and older CMakes do not know the "f" ones.
set_target_properties(nvfp4_kernels PROPERTIES CUDA_ARCHITECTURES OFF)

# Compiles csrc/<folder> for those of the chosen targets that match `pattern`.
function(add_kernels folder pattern)
  list(FILTER archs INCLUDE REGEX "^(${pattern})$")
  if(NOT archs)
    return()
  endif()
  list(TRANSFORM archs REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1")
  file(GLOB sources CONFIGURE_DEPENDS csrc/${folder}/*.cu)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${archs}")
  target_sources(nvfp4_kernels PRIVATE ${sources})
  string(TOUPPER ${folder} name)
  target_compile_definitions(nvfp4_kernels INTERFACE NVFP4_WITH_${name})
endfunction()

add_kernels(sm80 "80|90a|100f|110f|120f")
add_kernels(sm90 "90a|100f|110f|120f")
add_kernels(sm90a "90a")
add_kernels(sm100 "100f")

if("100f" IN_LIST archs)
  if(NOT EXISTS "${CUTLASS_INCLUDE_DIR}/cutlass/cutlass.h")
    message(FATAL_ERROR "sm_100f needs CUTLASS. Run `git submodule update --init --checkout`, "
                        "set CUTLASS_INCLUDE_DIR, or leave 100f out of NVFP4_GEMV_ARCHS.")
  endif()
  target_include_directories(nvfp4_kernels SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # A CUTLASS file takes about 5 GB to compile. Ninja honours the pool.
  cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR jobs "(${mebibytes} + 2750) / 5500")
  set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})
  set_target_properties(nvfp4_kernels PROPERTIES JOB_POOL_COMPILE compilers)
endif()

add_executable(gemv_example examples/gemv.cpp)
target_link_libraries(gemv_example PRIVATE nvfp4::kernels)
