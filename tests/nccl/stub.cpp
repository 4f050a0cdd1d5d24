// A CUDA runtime and an NCCL for torch's CUDA build to run on, loaded with LD_PRELOAD.
//
// Device memory is host memory, and kernels do nothing. NCCL's ranks are threads of one process, and
// its transfers really move data. Tests script failures, which strike rank 0, through `script`.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

extern "C" {
// tests/nccl/conftest.py has the same fields.
volatile struct {
  // What the test sets.
  long device_count_error, launch_error;  // as cudaError_t
  long init_state, enqueue_state, transfer_state;  // as ncclResult_t
  long hold_transfers, hold_abort;
  // What it reads.
  long enqueues, aborts_begun, live_communicators, uses_after_abort;
  long polls_in_vain, stream_waited_for, bytes_in_use_at_connect;
} script;
}

namespace {

enum { kSuccess = 0, kInvalidArgument = 4, kInProgress = 7, kFloat32 = 7 };
constexpr size_t kItemSize[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t

struct Part {
  int peer;
  char* data;
  size_t size;
  bool add;
};
struct Kernel {
  std::vector<Part> sends, receives;
  bool started = false, ended = false;
};
struct Comm {
  long id;
  int rank, size;
  bool aborted = false, launching = false;
  std::deque<std::shared_ptr<Kernel>> kernels;
};
struct Event {
  cudaStream_t stream = nullptr;
  std::shared_ptr<Kernel> after;
};
struct UniqueId {
  long id;
  char rest[120];
};

std::recursive_mutex mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> lock(mutex)

std::vector<Comm*> comms;
std::map<std::tuple<long, int, int>, std::deque<std::string>> wires;  // by id, sender, receiver
std::map<cudaStream_t, std::shared_ptr<Kernel>> last_on_stream;
std::map<void*, size_t> allocations;
long bytes_in_use = 0, ids = 0;
thread_local int group_depth = 0;
thread_local std::shared_ptr<Kernel> open_kernel;
thread_local Comm* open_comm = nullptr;
thread_local cudaError_t last_error = cudaSuccess;

bool advance(Comm& comm) {
  if (comm.kernels.empty() || (comm.rank == 0 && script.hold_transfers)) return false;
  Kernel& kernel = *comm.kernels.front();
  if (!kernel.started) {
    for (Part& part : kernel.sends)
      wires[{comm.id, comm.rank, part.peer}].emplace_back(part.data, part.size);
    return kernel.started = true;
  }
  for (Part& part : kernel.receives)
    if (wires[{comm.id, part.peer, comm.rank}].empty()) return false;
  for (Part& part : kernel.receives) {
    auto& wire = wires[{comm.id, part.peer, comm.rank}];
    if (wire.front().size() != part.size) abort();  // the real one would corrupt memory
    if (part.add) {
      for (size_t i = 0; i < part.size / 4; i++)
        ((float*)part.data)[i] += ((const float*)wire.front().data())[i];
    } else {
      memcpy(part.data, wire.front().data(), part.size);
    }
    wire.pop_front();
  }
  kernel.ended = true;
  comm.kernels.pop_front();
  return true;
}

void run_kernels() {
  for (bool moved = true; moved;) {
    moved = false;
    for (Comm* comm : comms) moved |= advance(*comm);
  }
}

int launch() {
  if (group_depth || !open_comm) return kSuccess;
  open_comm->kernels.push_back(std::move(open_kernel));
  open_comm->launching = true;
  script.enqueues = script.enqueues + (open_comm->rank == 0);
  open_comm = nullptr;
  return kInProgress;  // as every call on a non-blocking communicator may
}

// `describe(kernel, peer)` adds what passes between this rank and one other.
template <typename Describe>
int enqueue(Comm* comm, cudaStream_t stream, Describe describe) {
  LOCKED;
  script.uses_after_abort = script.uses_after_abort + comm->aborted;
  if (!open_comm) open_kernel = std::make_shared<Kernel>();
  open_comm = comm;
  last_on_stream[stream] = open_kernel;
  for (int peer = 0; peer < comm->size; peer++) describe(*open_kernel, peer);
  return launch();
}

int context_state(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}
int succeed() { return 0; }

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* unique) {
  LOCKED;
  *unique = {++ids, {}};
  return kSuccess;
}

int ncclCommInitRankConfig(Comm** comm, int size, UniqueId unique, int rank, void*) {
  LOCKED;
  comms.push_back(*comm = new Comm{unique.id, rank, size});
  script.live_communicators = script.live_communicators + 1;
  script.bytes_in_use_at_connect = bytes_in_use;
  return kInProgress;
}

int ncclCommGetAsyncError(Comm* comm, int* state) {
  LOCKED;
  if (!comm) return kInvalidArgument;  // and leaves `state` alone, as the real one does
  script.uses_after_abort = script.uses_after_abort + comm->aborted;
  *state = kSuccess;
  if (comm->rank) return kSuccess;
  if (script.init_state) {
    *state = script.init_state;
  } else if (comm->launching && script.enqueue_state) {
    *state = script.enqueue_state;
  } else if (comm->launching) {
    comm->launching = false;
  } else {
    *state = script.transfer_state;
  }
  script.polls_in_vain = script.polls_in_vain + (*state == kInProgress);
  return kSuccess;
}

int ncclCommAbort(Comm* comm) {
  if (!comm) return kSuccess;
  if (comm->rank == 0) {
    script.aborts_begun = script.aborts_begun + 1;
    while (script.hold_abort) usleep(1000);
  }
  LOCKED;
  for (auto& kernel : comm->kernels) {
    for (Part& part : kernel->receives) memset(part.data, 0xff, part.size);
    kernel->ended = true;
  }
  comm->kernels.clear();
  script.uses_after_abort = script.uses_after_abort + comm->aborted;
  script.live_communicators = script.live_communicators - 1;
  comm->aborted = true;
  return kSuccess;
}

int ncclGroupStart() { return group_depth++, kSuccess; }
int ncclGroupEnd() {
  LOCKED;
  return group_depth--, launch();
}
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, kSuccess; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, kSuccess; }

int ncclAllReduce(char* out, char* into, size_t count, int type, int op, Comm* comm,
                  cudaStream_t stream) {
  if (type != kFloat32 || op != 0) return kInvalidArgument;
  return enqueue(comm, stream, [&](Kernel& kernel, int peer) {
    kernel.sends.push_back({peer, out, count * 4});
    kernel.receives.push_back({peer, into, count * 4, peer > 0});
  });
}

int ncclAllGather(char* out, char* into, size_t count, int type, Comm* comm, cudaStream_t stream) {
  size_t size = count * kItemSize[type];
  return enqueue(comm, stream, [&](Kernel& kernel, int peer) {
    kernel.sends.push_back({peer, out, size});
    kernel.receives.push_back({peer, into + peer * size, size});
  });
}

int ncclBcast(char* data, size_t count, int type, int root, Comm* comm, cudaStream_t stream) {
  return enqueue(comm, stream, [&](Kernel& kernel, int peer) {
    if (comm->rank == root) kernel.sends.push_back({peer, data, count * kItemSize[type]});
    if (peer == root) kernel.receives.push_back({peer, data, count * kItemSize[type]});
  });
}

int ncclSend(char* data, size_t count, int type, int target, Comm* comm, cudaStream_t stream) {
  return enqueue(comm, stream, [&](Kernel& kernel, int peer) {
    if (peer == target) kernel.sends.push_back({peer, data, count * kItemSize[type]});
  });
}

int ncclRecv(char* data, size_t count, int type, int source, Comm* comm, cudaStream_t stream) {
  return enqueue(comm, stream, [&](Kernel& kernel, int peer) {
    if (peer == source) kernel.receives.push_back({peer, data, count * kItemSize[type]});
  });
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = !script.device_count_error;
  return (cudaError_t)script.device_count_error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {};
  strcpy(gpu->name, "Stub");
  gpu->major = 9;
  gpu->totalGlobalMem = 16L << 30;
  gpu->multiProcessorCount = 1;
  gpu->warpSize = 32;
  gpu->maxThreadsPerBlock = gpu->maxThreadsPerMultiProcessor = 1024;
  for (int axis = 0; axis < 3; axis++) gpu->maxGridSize[axis] = gpu->maxThreadsDim[axis] = 1024;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  LOCKED;
  bytes_in_use += allocations[*memory = aligned_alloc(512, size)] = size;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  LOCKED;
  bytes_in_use -= allocations[memory];
  allocations.erase(memory);
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* left, size_t* total) {
  *left = (*total = 16L << 30) - bytes_in_use;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) {
  LOCKED;
  allocations[*memory = aligned_alloc(512, (size + 511) / 512 * 512)] = 0;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) {
  LOCKED;
  *attributes = {allocations.count((void*)memory) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return memcpy(to, from, size), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  return memset(to, value, size), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return *stream = (cudaStream_t) new long, cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = (cudaEvent_t) new Event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCKED;
  *(Event*)event = {stream, last_on_stream[stream]};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  run_kernels();
  auto& after = ((Event*)event)->after;
  return !after || after->ended ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
  LOCKED;
  if (!((Event*)event)->after) script.stream_waited_for = (long)((Event*)event)->stream;
  return cudaSuccess;
}

int __cudaLaunchKernel() { return last_error = (cudaError_t)script.launch_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  return last_error = cudaSuccess, error;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = strcmp(name, "cuDevicePrimaryCtxGetState") ? (void*)succeed : (void*)context_state;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return context_state(device, flags, active);
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return *least = 0, *most = -3, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// These need only succeed. Any other call reaches the real runtime, and fails for want of a driver.
#define SUCCEEDS(name) \
  int name##_stub() __asm__(#name); \
  int name##_stub() { return 0; }
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
}
