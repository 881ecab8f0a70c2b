file(GLOB_RECURSE plugin_sources CONFIGURE_DEPENDS *.cpp)
add_library(plugin_objects OBJECT ${plugin_sources})
target_compile_definitions(plugin_objects PRIVATE NCCL_PROFILER_VERSION="${PROJECT_VERSION}")
target_compile_options(plugin_objects PRIVATE -ffunction-sections -fdata-sections)
# The callbacks are so short that their place in a cache line shows, and that packing their stores into vectors costs
# more than it saves.
set_source_files_properties(abi/adapters.cpp PROPERTIES COMPILE_OPTIONS "-falign-functions=64;-fno-tree-slp-vectorize")
target_link_libraries(plugin_objects PUBLIC trace_encoder deps::zstd Threads::Threads ${CMAKE_DL_LIBS})

add_library(plugin MODULE)
target_link_libraries(plugin PRIVATE plugin_objects)
set_target_properties(plugin PROPERTIES OUTPUT_NAME nccl-profiler LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# NCCL unloads a plugin after the last communicator, under its threads: nodelete keeps this one.
target_link_options(plugin PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete LINKER:-z,now
  LINKER:--gc-sections LINKER:--as-needed)
# With its own hidden C++ library it cannot clash with the program's. Sanitizers need the shared one.
if(NOT NCCL_PROFILER_SANITIZE)
  target_link_options(plugin PRIVATE -static-libstdc++ -static-libgcc LINKER:-z,defs)
endif()
