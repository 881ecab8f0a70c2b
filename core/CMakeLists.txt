# The plugin links this much of core/ and no more.
add_library(trace_encoder STATIC trace/encoder.cpp trace/json_text.cpp trace/operations.cpp)

file(GLOB reader_sources CONFIGURE_DEPENDS trace/read/*.cpp)
add_library(trace_reader STATIC ${reader_sources})
target_link_libraries(trace_reader PRIVATE deps::simdjson deps::zstd deps::zlib)
