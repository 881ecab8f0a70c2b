// What callbacks put in the rings. All ABI versions come down to these.
//
// Each thread has two rings, because the drain must know a call before it reads of its progress on another thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "plugin/record/handle.h"
#include "plugin/record/names.h"
#include "plugin/record/nccl_library.h"

namespace nccl_profiler {

enum class RecordType : uint8_t {
  // In the ring of calls.
  kCall = 1,
  kLaunch,
  kReturn,
  kIdentity,
  kHandOver,
  kMarked,
  kCoverage,
  kFrame,
  kStack,
  // In the ring of progress.
  kChannelStart,
  kChannelEnd,
  kTransferStart,
  kTransferEvent,
  // These are the commonest, and a single bit takes a single instruction to set.
  kNextChannelStart = 16,
  kNextChannelEnd = 32,
};

// A record's first word: type 8 | extra 8 | a handle's payload 48.
inline uint64_t record_head(RecordType type, uint64_t payload, uint8_t extra = 0) {
  return uint64_t{static_cast<uint8_t>(type)} << 56 | uint64_t{extra} << 48 | payload;
}
inline RecordType record_type(uint64_t head) { return static_cast<RecordType>(head >> 56); }
inline uint8_t record_extra(uint64_t head) { return static_cast<uint8_t>(head >> 48); }

template <class Record>
inline constexpr size_t kWords = sizeof(Record) / sizeof(uint64_t);

template <class Record>
uint64_t* end_of(Record* record) {
  return reinterpret_cast<uint64_t*>(record + 1);
}

template <class Record>
Record read_record(const uint64_t* words) {
  Record record;
  memcpy(static_cast<void*>(&record), words, sizeof record);
  return record;
}

// A Python stack's place in its thread's table. See stack_recorder.h.
using StackSlot = uint16_t;
inline constexpr StackSlot kNoStack = UINT16_MAX;
using ThreadName = std::array<char, 16>;

// One frame of a new stack. The file's name and then the function's follow it.
struct FrameRecord {
  static constexpr size_t kMostFile = 768, kMostFunction = 192;

  size_t words() const { return 2 + (size_t{file_bytes} + function_bytes + 7) / 8; }

  uint64_t head;
  int32_t line;
  uint16_t file_bytes, function_bytes;
};

// From here on, `slot` stands for the thread's last `depth` frames.
struct StackRecord {
  uint64_t head;
  ThreadName thread;
  StackSlot slot;
  uint16_t depth;
  bool truncated;
};

// Begins every other record in the ring of calls. `kernel` orders such records across threads.
struct CallHeader {
  uint64_t head;    // the payload has the rank, and the order or the number of a capture
  uint32_t kernel;  // low bits of the launch's number; in other records, of the next launch's
  uint16_t comm;    // slot
  uint16_t thread;
};

// A call by the application, or an operation that shows only at its launch.
struct CallRecord {
  enum Flags : uint8_t {
    kCapture = 1,
    kReplay = 2,
    kAtLaunch = 4,
    kNeverLaunched = 8,
    kReplaysUnseen = 16
  };  // the head's extra

  CallHeader header;
  uint64_t ticks;
  uint64_t count;
  uint64_t stream;  // of a replay: the number of its capture
  uint64_t tag;
  int64_t seq;
  int32_t root;
  NameId op, dtype;
  StackSlot stack;
};

// NCCL has handed the operation to its background threads.
struct LaunchRecord {
  enum Flags : uint8_t {  // the head's extra
    kNoTimer = 1,
    kSymmetric = 2,
    kCopyEngine = 4,
    kAfterEagerCall = 8,  // a replay, where the communicator's latest call was not captured, or may not have been
    kSeemsCaptured = 16,  // before ABI v5, where NCCL does not say
  };

  CallHeader header;
  int64_t seq;  // kAbsent where the call has it
  int32_t peer;
  NameId algo, proto, variant;
  uint8_t channels;  // 0 if unknown
};

// A group has returned, and some of its calls were not launched on its thread.
struct ReturnRecord {
  enum Flags : uint8_t { kLoneCall = 1, kAllHandedOver = 2, kHandOverDeferred = 4 };  // the head's extra

  CallHeader header;
  uint64_t first_ticks;  // of the group's first call
};

// Before ABI v4 a communicator is named only by its operations.
struct IdentityRecord {
  CallHeader header;
  uint64_t id;
  int64_t comm_rank;
};

// Under the CUDA timer. As kHandOver: the operations that follow are this launch's. As kMarked: the launch has its
// events, or the head's extra is the `Untimed` that says why not.
struct MarkRecord {
  CallHeader header;
  int64_t launch;
};

// What NCCL reports has changed.
struct CoverageRecord {
  CallHeader header;
  uint64_t ticks;
  int64_t calls;  // made before
  Coverage coverage;
};

// The first start or end in a run for one operation. Each further one is a single word, of type kNextChannel*. Its
// payload has the channel as the detail, and the stamp's distance from the run's base as the number.
struct ChannelRecord {
  static constexpr uint64_t kReach = uint64_t{1} << 31;  // from the base: a second either way of the first stamp

  uint64_t base() const { return stamp - kReach / 2; }

  uint64_t head;  // if the extra is 1, a word of ticks follows the record
  uint64_t stamp;
};

struct TransferStartRecord {
  uint64_t head;  // the extra is the rank that carries it
  uint64_t ticks;
  uint64_t context;
  uint64_t parent;
  int32_t peer;
  uint8_t channel;
  bool send;
};

// The head's extra is one of NCCL's states or of those below.
struct TransferEventRecord {
  enum Event : uint8_t { kStepStart = 64, kStepStop, kTransferStop };

  uint64_t head;
  uint64_t ticks;
  uint64_t bytes;
};

static_assert(sizeof(CallRecord) == 64 && sizeof(LaunchRecord) == 32 && sizeof(ChannelRecord) == 16);
static_assert(sizeof(ReturnRecord) == 24 && sizeof(IdentityRecord) == 32);
static_assert(sizeof(FrameRecord) == 16 && sizeof(StackRecord) == 32);
static_assert(sizeof(MarkRecord) == 24 && sizeof(CoverageRecord) == 40);
static_assert(sizeof(TransferStartRecord) == 40 && sizeof(TransferEventRecord) == 24);

}  // namespace nccl_profiler
