#include "nccl_profiler/reader.h"
