/* NCCL between processes, through shared memory. A send lasts until its receive has begun, the two
 * ends must agree on what they move, and sums go round a ring from a start that depends on the
 * element's place and on the members. Communicators are non-blocking: a call takes effect only when
 * its state has been asked for twice. */
#include "emulation.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <cuda_bf16.h>
#include <fcntl.h>
#include <memory>
#include <random>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>
#include <vector>

using namespace emulation;

namespace {

/* From one rank to another. Index 1 of a pair is the sender's, and 0 the receiver's. */
struct channel {
    std::atomic<uint64_t> begun[2]; /* transfers */
    std::atomic<uint64_t> filled;   /* bytes of the box */
    std::atomic<int> gpu_of_sender; /* plus 1 */
    uint64_t label;
    char box[1 << 20];
};

} // namespace

struct ncclComm {
    int rank;
    int size;
    channel *channels; /* (size, size) */
    std::vector<uint64_t> issued[2], ended[2];
    uint64_t operations_issued = 0;
    uint64_t operations_ended = 0;
    std::atomic<ncclResult_t> state{ncclSuccess};
    int first_gpu = 0;
    std::function<ncclResult_t()> pending{}; /* gives ncclInProgress until it has finished */
    bool was_polled = false;
    bool is_finalised = false;
    bool is_aborted = false;

    channel &between(bool is_send, int peer) const {
        return channels[is_send ? rank * size + peer : peer * size + rank];
    }
};

namespace {

std::atomic<bool> has_failed;

struct transfer {
    bool is_send;
    int peer;
    char *data;
    uint64_t bytes;
    uint64_t kind = 0; /* of the collective that it belongs to */
    uint64_t index = 0;
    uint64_t moved = 0;

    bool has_partner(const ncclComm &comm) const {
        return comm.between(is_send, peer).begun[!is_send] > index;
    }

    /* Whether it moved anything. */
    bool move(ncclComm &comm) {
        channel &c = comm.between(is_send, peer);
        if (comm.ended[is_send][peer] != index || !has_partner(comm) || (c.filled == 0) != is_send)
            return false;
        uint64_t part_bytes = std::min<uint64_t>(bytes - moved, sizeof c.box);
        if (is_send)
            c.label = kind << 48 | bytes;
        else if (c.label != (kind << 48 | bytes))
            breach("the ranks of a communicator made different calls");
        memcpy(is_send ? c.box : data + moved, is_send ? data + moved : c.box, part_bytes);
        c.filled = is_send ? part_bytes : 0;
        moved += part_bytes;
        comm.ended[is_send][peer] += moved == bytes;
        return true;
    }
};

/* One kernel of NCCL. */
struct batch {
    ncclComm *comm = nullptr;
    cudaStream_t stream = nullptr;
    std::vector<transfer> transfers;
    std::function<void()> before, after;
    uint64_t index = 0;
    bool has_begun = false;

    /* EMULATED_STALL is the operation from which GPU 1 is cut off. */
    bool stalls() const {
        if (current_gpu() != 1 || index < (uint64_t)setting("EMULATED_STALL", -1))
            return false;
        has_failed = true;
        comm->state = (ncclResult_t)setting("EMULATED_ERROR", ncclSuccess);
        return true;
    }

    void begin() {
        if (comm->operations_ended != index)
            breach("an operation overtook another on its communicator");
        if (before)
            before();
        for (const transfer &t : transfers)
            comm->between(t.is_send, t.peer).begun[t.is_send] = t.index + 1;
        has_begun = true;
    }

    bool attempt() {
        if (stalls())
            return false;
        if (!has_begun)
            begin();
        while (std::count_if(transfers.begin(), transfers.end(),
                             [&](transfer &t) { return t.move(*comm); }) > 0) {
        }
        for (const transfer &t : transfers)
            if (t.moved < t.bytes)
                return false;
        if (after)
            after();
        comm->operations_ended++;
        return true;
    }
};

bool is_grouping;
batch grouped;
std::atomic<int> callers;

/* Lives for as long as a call that uses a communicator. */
struct call_guard {
    explicit call_guard(const ncclComm *comm) {
        if (callers++ > 0)
            breach("two threads are inside NCCL");
        if (comm && comm->is_aborted)
            breach("a communicator was used after its abort");
    }

    ~call_guard() {
        callers--;
    }
};

ncclResult_t defer(ncclComm_t comm, std::function<ncclResult_t()> work) {
    if (comm->pending)
        breach("a call came while another was in progress");
    comm->pending = std::move(work);
    comm->was_polled = false;
    return ncclInProgress;
}

ncclResult_t launch(batch b) {
    b.index = b.comm->operations_issued++;
    for (transfer &t : b.transfers)
        t.index = b.comm->issued[t.is_send][t.peer]++;
    auto shared = std::make_shared<batch>(std::move(b));
    auto is_awaited = [shared] {
        return std::any_of(shared->transfers.begin(), shared->transfers.end(),
                           [&](const transfer &t) { return t.has_partner(*shared->comm); });
    };
    enqueue(shared->stream, {[shared] { return shared->attempt(); }, is_awaited});
    return ncclSuccess;
}

ncclResult_t submit(const batch &b) {
    return defer(b.comm, [b] { return launch(b); });
}

size_t size_of(ncclDataType_t type) {
    return type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : type == ncclFloat32 ? 4 : 8;
}

ncclResult_t post(transfer t, ncclComm_t comm, cudaStream_t stream) {
    call_guard guard(comm);
    require_device_memory(t.data, t.bytes);
    if (t.peer < 0 || t.peer >= comm->size || t.bytes == 0 ||
        (t.peer == comm->rank && !is_grouping))
        return ncclInvalidArgument;
    if (grouped.comm && (grouped.comm != comm || grouped.stream != stream))
        breach("a group of calls spans communicators or streams");
    grouped.comm = comm;
    grouped.stream = stream;
    grouped.transfers.push_back(t);
    return is_grouping ? ncclSuccess : submit(std::exchange(grouped, {}));
}

/* Every rank gets the input of every other, (size, bytes), and then calls `conclude` on them. */
ncclResult_t collective(uint64_t kind, const void *input, uint64_t bytes, ncclComm_t comm,
                        cudaStream_t stream, std::function<void(const char *)> conclude) {
    call_guard guard(comm);
    require_device_memory(input, bytes);
    auto all = std::make_shared<std::vector<char>>(comm->size * bytes);
    char *own = all->data() + comm->rank * bytes;
    batch b = {
        comm, stream, {}, [=] { memcpy(own, input, bytes); }, [=] { conclude(all->data()); }};
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer == comm->rank)
            continue;
        b.transfers.push_back({true, peer, own, bytes, kind});
        b.transfers.push_back({false, peer, all->data() + peer * bytes, bytes, kind});
    }
    return submit(std::move(b));
}

template <typename T, typename Wide = T>
void add_round_ring(void *sums, const char *all, const ncclComm &comm, size_t total, size_t first,
                    size_t count) {
    int ranks = comm.size;
    for (size_t i = first; i < first + count; i++) {
        size_t start = (i * ranks / total + comm.first_gpu) % ranks;
        T sum = ((const T *)all)[start * total + i];
        for (int step = 1; step < ranks; step++)
            sum = (Wide)sum + (Wide)((const T *)all)[(start + step) % ranks * total + i];
        ((T *)sums)[i - first] = sum;
    }
}

/* This rank gets `count` of the `total` sums, from `first` on. */
ncclResult_t sum(uint64_t kind, const void *input, void *sums, size_t total, size_t first,
                 size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                 cudaStream_t stream) {
    if (op != ncclSum || type == ncclUint8)
        return ncclInvalidArgument;
    if (count > 0 && sums != (const char *)input + first * size_of(type))
        breach("a sum is not in place");
    if (setting("EMULATED_LOG", 0) && comm->size > 2 && total > 100)
        fprintf(stderr, "emulation: NCCL sums %zu elements\n", total);
    auto add = type == ncclBfloat16  ? add_round_ring<__nv_bfloat16, float>
               : type == ncclFloat32 ? add_round_ring<float>
               : type == ncclFloat64 ? add_round_ring<double>
                                     : add_round_ring<uint64_t>;
    return collective(kind, input, total * size_of(type), comm, stream,
                      [=](const char *all) { add(sums, all, *comm, total, first, count); });
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    snprintf(id->internal, sizeof id->internal, "/reshard-emulation-%d-%u", getpid(),
             std::random_device()());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    call_guard guard(nullptr);
    if (config->blocking != 0)
        breach("a blocking communicator cannot be aborted");
    size_t bytes = size * size * sizeof(channel);
    int file = shm_open(id.internal, O_CREAT | O_RDWR, 0600);
    if (file < 0 || ftruncate(file, (off_t)bytes) != 0)
        return ncclSystemError;
    auto *channels = (channel *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    std::vector<uint64_t> zeros(size);
    ncclComm_t comm = *out = new ncclComm{rank, size, channels, {zeros, zeros}, {zeros, zeros}};
    int own = current_gpu() + 1;
    for (int peer = 0; peer < size; peer++)
        comm->between(true, peer).gpu_of_sender = own;
    return defer(comm, [=] {
        int sharing_gpu = 0;
        for (int peer = 0; peer < size; peer++) {
            if (comm->between(false, peer).gpu_of_sender == 0)
                return ncclInProgress;
            sharing_gpu += comm->between(false, peer).gpu_of_sender == own;
        }
        comm->first_gpu = comm->between(false, 0).gpu_of_sender - 1;
        shm_unlink(id.internal);
        serve_peers();
        return sharing_gpu == 1 ? ncclSuccess : ncclInvalidUsage;
    });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    call_guard guard(comm);
    return defer(comm, [=] {
        comm->is_finalised = comm->operations_ended == comm->operations_issued;
        return comm->is_finalised ? ncclSuccess : ncclInProgress;
    });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    call_guard guard(comm);
    if (!comm->is_finalised)
        breach("a communicator was destroyed before it was finalised");
    munmap(comm->channels, comm->size * comm->size * sizeof(channel));
    delete comm;
    return ncclSuccess;
}

/* It takes long enough for a thread that still calls NCCL to be caught. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    call_guard guard(comm);
    comm->is_aborted = true;
    usleep(100000);
    fprintf(stderr, "emulation: a communicator is aborted\n");
    return ncclSuccess;
}

/* Only the thread that made a call finishes it, as only that one may use its stream here. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    call_guard guard(comm);
    *state = comm->state;
    if (*state != ncclSuccess || !comm->pending)
        return ncclSuccess;
    bool is_due = gettid() == getpid() && std::exchange(comm->was_polled, true);
    *state = is_due ? comm->pending() : ncclInProgress;
    if (*state != ncclInProgress)
        comm->pending = nullptr;
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) {
    return has_failed ? "the emulated link is cut" : "";
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError    ? "remote process exited or there was a network error"
           : result == ncclInvalidUsage ? "invalid usage"
                                        : "invalid argument";
}

ncclResult_t ncclGroupStart() {
    return std::exchange(is_grouping, true) ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    call_guard guard(grouped.comm);
    if (!std::exchange(is_grouping, false))
        return ncclInvalidUsage;
    return grouped.comm ? submit(std::exchange(grouped, {})) : ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return post({true, peer, (char *)data, count * size_of(type)}, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return post({false, peer, (char *)data, count * size_of(type)}, comm, stream);
}

ncclResult_t ncclAllReduce(const void *input, void *sums, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return sum(1, input, sums, count, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *sums, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return sum(2, input, sums, comm->size * count, comm->rank * count, count, type, op, comm,
               stream);
}

ncclResult_t ncclReduce(const void *input, void *sums, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return sum(3 + 8 * root, input, sums, count, 0, comm->rank == root ? count : 0, type, op, comm,
               stream);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    uint64_t bytes = count * size_of(type);
    require_device_memory(output, bytes);
    return collective(4 + 8 * root, input, bytes, comm, stream,
                      [=](const char *all) { memcpy(output, all + root * bytes, bytes); });
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    uint64_t bytes = count * size_of(type);
    require_device_memory(output, comm->size * bytes);
    if (input != (char *)output + comm->rank * bytes)
        breach("an all-gather is not in place");
    return collective(5, input, bytes, comm, stream,
                      [=](const char *all) { memcpy(output, all, comm->size * bytes); });
}
