// Puts NVIDIA's declarations into debug information. Their profiler.h includes every profiler_v*.h.
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "err.h"
#include "profiler.h"
