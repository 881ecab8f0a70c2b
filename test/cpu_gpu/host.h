// The machine that this process believes it runs on: its name, its wall clock and the stand-in's settings.
#pragma once

#include <cstdint>
#include <string>

namespace cpu_gpu {

// Unix time by the one real clock, whatever this node's wall clock shows.
int64_t true_now_ns();
void sleep_ns(int64_t duration);

double setting(const char* name, double fallback);
std::string host_name();
std::string job_file(const std::string& name);  // in $CPUGPU_DIR, which all ranks share

[[noreturn]] void die(const std::string& why);

}  // namespace cpu_gpu
