#include "client/cpp/state/shared_memory.h"

#include <array>
#include <cstring>

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "client/cpp/base/cuda.h"
#include "kernels/base/same_user.h"

namespace attnd::client {
namespace {

// The socket for the server's own user if this is that user, and else the operator's.
absl::StatusOr<Descriptor> ConnectForRegions(const v1::Regions& offered, bool for_gpu,
                                             const Budget& budget) {
  if (!offered.same_user_socket().empty()) {
    auto socket = ConnectUnix('\0' + offered.same_user_socket(), SOCK_SEQPACKET, budget);
    if (socket.ok() && IsSameUser(socket->get())) return socket;
  }
  if (for_gpu || offered.socket().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat(offered.same_user_socket().empty()
                         ? "regions are off: the server was"
                         : "the server is another user's or another machine's, and was",
                     " started without ", for_gpu ? "--gpu-regions" : "--region-socket"));
  }
  absl::StatusOr<Descriptor> socket = ConnectUnix(offered.socket(), SOCK_SEQPACKET, budget);
  if (socket.ok()) return socket;
  return absl::FailedPreconditionError(
      absl::StrCat("regions need the server on this machine, and its socket ", offered.socket(),
                   " cannot be reached: ", socket.status().message()));
}

absl::Status CheckSize(int64_t size) {
  if (size < 1) return Refuse("size is ", size, ", but must be at least 1");
  // Shared memory is a file, and growing one past this limit would kill the process.
  rlimit most{};
  if (getrlimit(RLIMIT_FSIZE, &most) == 0 && std::cmp_less_equal(size, most.rlim_cur))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("ulimit -f does not allow ", size, " bytes"));
}

bool SendWithFile(int socket, std::string bytes, int file) {
  iovec data = {bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  if (file >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof(file));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL) >= 0;
}

// Registers `memory`, or else the memfd `file`.
absl::StatusOr<Region> Register(const std::shared_ptr<LeaseState>& lease, const v1::CudaIpc* memory,
                                int file, int64_t size, const Budget& budget) {
  v1::RegisterRegionRequest request;
  request.set_lease(lease->handle());
  request.set_size(size);
  request.set_request_id(RandomId());
  if (memory != nullptr) *request.mutable_cuda() = *memory;
  ATTND_ASSIGN(const auto status, lease->connection().Status(budget));
  v1::RegionSocketReply reply;
  if (memory != nullptr && status->regions().gpu()) {
    ATTND_TRY(
        lease->connection().Call("RegisterRegion", request, {*reply.mutable_region()}, budget));
    return Region(lease, reply.region());
  }
  request.set_region_key(lease->region_key());
  ATTND_ASSIGN(const Descriptor peer,
               ConnectForRegions(status->regions(), memory != nullptr, budget));
  std::array<char, 4096> bytes{};
  ssize_t received = 0;
  if (SendWithFile(peer.get(), request.SerializeAsString(), file)) {
    ATTND_TRY(budget.Await(peer.get(), POLLIN).status());
    received = recv(peer.get(), bytes.data(), bytes.size(), 0);
  }
  if (received <= 0 || !reply.ParseFromArray(bytes.data(), static_cast<int>(received))) {
    return absl::FailedPreconditionError("the region socket closed without an answer");
  }
  ATTND_TRY(absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message()));
  reply.mutable_region()->set_size(size);
  return Region(lease, reply.region());
}

}  // namespace

absl::StatusOr<std::shared_ptr<char>> MapPrivate(int64_t size) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map ", size, " bytes: ", LastSystemError()));
  }
  // A GPU or a network card may come to hold these pages, and must not lose them to a child's copy.
  madvise(mapped, size, MADV_DONTFORK);
  return std::shared_ptr<char>(static_cast<char*>(mapped),
                               [size](char* start) { munmap(start, size); });
}

absl::Status MayShareHost(const v1::Regions& offered, int64_t size, const Budget& budget) {
  ATTND_TRY(CheckSize(size));
  return ConnectForRegions(offered, false, budget).status();
}

absl::StatusOr<SharedMemory> ShareHost(const std::shared_ptr<LeaseState>& lease, int64_t size,
                                       const Budget& budget) {
  ATTND_TRY(CheckSize(size));
  const Descriptor file(memfd_create("attnd-region", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* mapped = MAP_FAILED;
  if (file.get() >= 0 && ftruncate(file.get(), size) == 0 &&
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
    mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  }
  if (mapped == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot make ", size, " bytes of shared memory: ", LastSystemError()));
  }
  const std::shared_ptr<char> memory(static_cast<char*>(mapped), [size](char* start) {
    StopCopying(start);
    munmap(start, size);
  });
  ATTND_ASSIGN(Region region, Register(lease, nullptr, file.get(), size, budget));
  return SharedMemory{memory, TensorView::kHost, std::move(region)};
}

absl::StatusOr<SharedMemory> ShareGpu(const std::shared_ptr<LeaseState>& lease, int gpu,
                                      const std::string& device, int64_t size,
                                      const Budget& budget) {
  absl::StatusOr<cuda::Allocation> made = cuda::Allocate(gpu, size);
  if (absl::IsResourceExhausted(made.status()) && budget.reclaim) {
    budget.reclaim();
    made = cuda::Allocate(gpu, size);
  }
  ATTND_TRY(made.status());
  v1::CudaIpc memory;
  memory.set_device(device);
  memory.set_memory_handle(made->ipc_handle);
  ATTND_ASSIGN(Region region, RegisterIpc(lease, memory, size, budget));
  return SharedMemory{made->memory, gpu, std::move(region)};
}

absl::StatusOr<Region> RegisterIpc(const std::shared_ptr<LeaseState>& lease,
                                   const v1::CudaIpc& memory, int64_t size, const Budget& budget) {
  return Register(lease, &memory, -1, size, budget);
}

}  // namespace attnd::client
