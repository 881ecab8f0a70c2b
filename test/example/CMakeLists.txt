# The example needs the CUDA runtime and NCCL: the machine's own, or those that scripts/setup.sh put in the cache.
set(cache $ENV{HOME}/.cache/nccl-profiler)
if(DEFINED ENV{NCCL_PROFILER_CACHE})
  set(cache $ENV{NCCL_PROFILER_CACHE})
endif()
file(GLOB wheels ${cache}/cuda/nvidia/* ${cache}/nccl/2.28.9/nvidia/nccl)
set(places $ENV{CUDA_HOME} /usr/local/cuda ${wheels})

find_path(EXAMPLE_CUDA_INCLUDE cuda_runtime.h PATHS ${places} PATH_SUFFIXES include)
find_path(EXAMPLE_CRT_INCLUDE crt/host_config.h PATHS ${places} PATH_SUFFIXES include)
find_path(EXAMPLE_CCCL_INCLUDE nv/target PATHS ${places} PATH_SUFFIXES include include/cccl)
find_path(EXAMPLE_NCCL_INCLUDE nccl.h PATHS ${places} PATH_SUFFIXES include)
find_library(EXAMPLE_CUDA_RUNTIME NAMES libcudart.so libcudart.so.12 PATHS ${places} PATH_SUFFIXES lib64 lib)
find_library(EXAMPLE_NCCL NAMES libnccl.so.2 PATHS ${places} PATH_SUFFIXES lib64 lib)
if(NOT (EXAMPLE_CUDA_INCLUDE AND EXAMPLE_CRT_INCLUDE AND EXAMPLE_NCCL_INCLUDE AND EXAMPLE_CUDA_RUNTIME AND EXAMPLE_NCCL))
  message(WARNING "The example program is left out: it needs the CUDA runtime and NCCL, which scripts/setup.sh installs")
  return()
endif()

add_executable(example-training training.cpp)
target_include_directories(example-training SYSTEM PRIVATE ${EXAMPLE_CUDA_INCLUDE} ${EXAMPLE_CRT_INCLUDE}
                           ${EXAMPLE_NCCL_INCLUDE} $<$<BOOL:${EXAMPLE_CCCL_INCLUDE}>:${EXAMPLE_CCCL_INCLUDE}>)
target_link_libraries(example-training PRIVATE ${EXAMPLE_CUDA_RUNTIME} ${EXAMPLE_NCCL})
