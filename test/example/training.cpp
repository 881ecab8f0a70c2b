// The communication of a small training job with tensor, pipeline and data parallelism. It is an ordinary NCCL program
// and knows nothing of the profiler. Start one process per GPU, with RANK, WORLD_SIZE and LOCAL_RANK set as torchrun
// does.
#include <cuda_runtime.h>
#include <nccl.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

namespace {

using std::chrono::milliseconds;

constexpr char kUsage[] =
    "usage: example-training ID_FILE [--steps N] [--slow-rank R] [--slow-ms MS] [--mismatch-rank R]\n"
    "  ID_FILE          a path that does not exist yet; rank 0 passes NCCL's unique id through it\n"
    "  --slow-rank      this rank computes --slow-ms (default 20) longer at every step\n"
    "  --mismatch-rank  half-way through, this rank passes a wrong element count, and the job hangs\n"
    "Set RANK, LOCAL_RANK and WORLD_SIZE, which must be a multiple of 4.";

constexpr int kLayers = 2;
constexpr size_t kActivations = 8 << 20;  // bfloat16
constexpr size_t kParameters = 32 << 20;  // float32 gradients, bfloat16 weights
constexpr size_t kStatistics = 262144;    // float32

[[noreturn]] void fail(const std::string& message) {
  fprintf(stderr, "%s\n", message.c_str());
  exit(1);
}

void check(cudaError_t result) {
  if (result != cudaSuccess) fail(std::string("CUDA: ") + cudaGetErrorString(result));
}

void check(ncclResult_t result) {
  if (result != ncclSuccess) fail(std::string("NCCL: ") + ncclGetErrorString(result));
}

int number(const char* text) {
  char* end = nullptr;
  const long value = text ? strtol(text, &end, 10) : 0;
  if (!text || end == text || *end) fail(kUsage);
  return static_cast<int>(value);
}

struct Options {
  int rank = number(getenv("RANK"));
  int local_rank = number(getenv("LOCAL_RANK"));
  int world_size = number(getenv("WORLD_SIZE"));
  std::string id_file;
  int steps = 40;
  int slow_rank = -1;
  int slow_ms = 20;
  int mismatch_rank = -1;
};

Options parse_options(int argc, char** argv) {
  Options options;
  if (argc < 2 || argv[1][0] == '-' || options.world_size % 4 != 0) fail(kUsage);
  options.id_file = argv[1];
  for (int i = 2; i < argc; i += 2) {
    const std::string flag = argv[i];
    const int value = number(argv[i + 1]);
    if (flag == "--steps") {
      options.steps = value;
    } else if (flag == "--slow-rank") {
      options.slow_rank = value;
    } else if (flag == "--slow-ms") {
      options.slow_ms = value;
    } else if (flag == "--mismatch-rank") {
      options.mismatch_rank = value;
    } else {
      fail(kUsage);
    }
  }
  return options;
}

ncclUniqueId share_unique_id(const Options& options) {
  ncclUniqueId id;
  if (options.rank == 0) {
    check(ncclGetUniqueId(&id));
    if (!std::ofstream(options.id_file).write(id.internal, sizeof id).flush()) fail("cannot write " + options.id_file);
  }
  while (!std::ifstream(options.id_file).read(id.internal, sizeof id)) std::this_thread::sleep_for(milliseconds(10));
  return id;
}

ncclConfig_t named([[maybe_unused]] const char* name) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  config.commName = name;
#endif
  return config;
}

// Neighbouring ranks share a layer's tensors, and the two halves of the job are the pipeline's stages.
class Trainer {
 public:
  explicit Trainer(const Options& options) : options_(options), stage_(options.rank / (options.world_size / 2)) {
    check(cudaSetDevice(options.local_rank));
    check(cudaStreamCreate(&stream_));
    check(cudaMalloc(&input_, kParameters * sizeof(float)));
    check(cudaMalloc(&output_, kParameters * sizeof(float)));
    ncclConfig_t config = named("world");
    check(ncclCommInitRankConfig(&world_, options.world_size, share_unique_id(options), options.rank, &config));
    tensor_ = split("tensor", options.rank / 2);
    pipeline_ = split("pipeline", options.rank % (options.world_size / 2));
    // Four ranks leave no room for a third dimension, so there the data groups span both stages.
    data_ = split("data", options.rank % 2 + (options.world_size > 4 ? 2 * stage_ : 0));
    check(ncclCommCount(data_, &replicas_));
    check(ncclBroadcast(input_, output_, kParameters, ncclBfloat16, 0, data_, stream_));
  }

  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  ~Trainer() {
    for (ncclComm_t comm : {data_, pipeline_, tensor_, world_}) ncclCommDestroy(comm);
    cudaFree(input_);
    cudaFree(output_);
    cudaStreamDestroy(stream_);
  }

  void step(int number) {
    if (options_.rank == options_.slow_rank) compute(milliseconds(options_.slow_ms));
    run_layers();
    exchange_with_other_stage();
    run_layers();
    const size_t shard = kParameters / replicas_;
    check(ncclReduceScatter(input_, output_, shard, ncclFloat32, ncclSum, data_, stream_));
    const bool goes_wrong = options_.rank == options_.mismatch_rank && number == options_.steps / 2;
    check(ncclAllReduce(input_, output_, goes_wrong ? 1025 : kStatistics, ncclFloat32, ncclSum, world_, stream_));
    check(ncclAllGather(input_, output_, shard, ncclBfloat16, data_, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  ncclComm_t split(const char* name, int color) {
    ncclComm_t comm = nullptr;
    ncclConfig_t config = named(name);
    check(ncclCommSplit(world_, color, options_.rank, &comm, &config));
    return comm;
  }

  // Takes the place of the model's own kernels.
  static void compute(milliseconds duration) { std::this_thread::sleep_for(duration); }

  void run_layers() {
    for (int layer = 0; layer < kLayers; ++layer) {
      compute(milliseconds(3));
      check(ncclAllReduce(input_, output_, kActivations, ncclBfloat16, ncclSum, tensor_, stream_));
    }
  }

  // One micro-batch's activations go forward while another's gradients come back.
  void exchange_with_other_stage() {
    check(ncclGroupStart());
    check(ncclSend(input_, kActivations, ncclBfloat16, 1 - stage_, pipeline_, stream_));
    check(ncclRecv(output_, kActivations, ncclBfloat16, 1 - stage_, pipeline_, stream_));
    check(ncclGroupEnd());
  }

  Options options_;
  int stage_;
  int replicas_ = 1;
  cudaStream_t stream_ = nullptr;
  void* input_ = nullptr;
  void* output_ = nullptr;
  ncclComm_t world_ = nullptr;
  ncclComm_t tensor_ = nullptr;
  ncclComm_t pipeline_ = nullptr;
  ncclComm_t data_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) {
  const Options options = parse_options(argc, argv);
  Trainer trainer(options);
  for (int step = 0; step < options.steps; ++step) trainer.step(step);
  if (options.rank == 0) printf("Trained %d steps on %d ranks.\n", options.steps, options.world_size);
}
