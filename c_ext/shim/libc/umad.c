/*
 * The fast path of /dev/infiniband/umad*: a MAD to a node's firmware is sent, and answered, inside write().
 *
 * The file is one end of a packet socket, which holds one packet for each MAD that can be read. This process borrows
 * the supervisor's end, the peer, and queues an answer there as a one-byte token followed by the MAD. So poll, threads,
 * dup and fork need no help. A bare token stands for a MAD that the supervisor holds. Any other write goes to the
 * supervisor, which also takes over a request that was not answered at once.
 */
#include "libc.h"

#include <endian.h>
#include <hca/firmware.h>
#include <rdma/ib_user_mad.h>
#include <sys/socket.h>
#include <time.h>

struct packet {
    struct ib_user_mad_hdr header;
    uint8_t mad[HCA_MAD_BYTES];
};

struct fast_path {
    LIST_ENTRY(fast_path) link;
    uint32_t identity; /* of the file */
    hca_ref gate;
    struct hangup_fd peer;
};

/* Held for reading while a fast path is in use. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static LIST_HEAD(, fast_path) fast_paths;

static struct fast_path *find(uint32_t identity)
{
    struct fast_path *path;
    LIST_FOREACH (path, &fast_paths, link)
        if (path->identity == identity)
            break;
    return path;
}

static void discard(struct fast_path *path)
{
    LIST_REMOVE(path, link);
    close_private(path->peer.fd);
    free(path);
}

/* The child has yet to join the fabric. */
static void discard_all_in_child(void)
{
    pthread_rwlock_init(&lock, NULL);
    while (!LIST_EMPTY(&fast_paths))
        discard(LIST_FIRST(&fast_paths));
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, discard_all_in_child);
}

static NOINLINE void open_fast_path(int fd, uint32_t identity)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    struct gate_reply reply;
    if (ASK(open_mad_gate, &reply, .fd = fd) || reply.fds[0] < 0)
        return;
    pthread_rwlock_wrlock(&lock);
    struct fast_path *path = find(identity) ? NULL : malloc(sizeof *path);
    if (path) {
        *path = (struct fast_path){ .identity = identity, .gate = reply.gate };
        /* While we hold the peer, the supervisor's death does not hang up the socket. */
        hangup_add_fd(&path->peer, keep_private(reply.fds[0]));
        LIST_INSERT_HEAD(&fast_paths, path, link);
    } else {
        close(reply.fds[0]);
    }
    pthread_rwlock_unlock(&lock);
}

/* If the file has another descriptor, its next write sets the fast path up again. */
void close_fast_path(int fd)
{
    enter_critical();
    pthread_rwlock_wrlock(&lock);
    struct fast_path *path = find(unchecked_fd_info(fd).identity);
    if (path) {
        hangup_remove_fd(&path->peer);
        discard(path);
    }
    pthread_rwlock_unlock(&lock);
    leave_critical();
}

/* Returns with the lock held for reading, unless it returns NULL. */
static struct fast_path *hold_fast_path(int fd)
{
    uint32_t identity = unchecked_fd_info(fd).identity;
    for (bool has_asked = false;; has_asked = true) {
        pthread_rwlock_rdlock(&lock);
        struct fast_path *path = find(identity);
        if (path)
            return path;
        pthread_rwlock_unlock(&lock);
        if (has_asked || join_fabric())
            return NULL;
        open_fast_path(fd, identity);
    }
}

/* An answer replaces the request. */
static enum hca_mad_fate send_to_firmware(hca_ref gate, struct packet *packet)
{
    const struct ib_user_mad_hdr *header = &packet->header;
    struct hca_actor *actor = thread_actor ?: create_thread_actor();
    struct hca_mad mad = { .qp = be32toh(header->qpn),
                           .lid = be16toh(header->lid),
                           .pkey_index = header->pkey_index,
                           .sl = header->sl,
                           .path_bits = header->path_bits };
    memcpy(mad.bytes, packet->mad, HCA_MAD_BYTES);
    enum hca_mad_fate fate = actor ? hca_mad_send(actor, gate, header->id, &mad) : HCA_MAD_NOT_SENT;
    if (fate == HCA_MAD_ANSWERED) {
        packet->header = (struct ib_user_mad_hdr){ .id = header->id,
                                                   .length = sizeof *packet,
                                                   .qpn = header->qpn,
                                                   .lid = htobe16(mad.lid),
                                                   .sl = mad.sl,
                                                   .path_bits = mad.path_bits,
                                                   .pkey_index = mad.qp ? mad.pkey_index : 0 };
        memcpy(packet->mad, mad.bytes, HCA_MAD_BYTES);
    }
    return fate;
}

static bool queue_answer(int peer, const struct packet *answer)
{
    char message[1 + sizeof *answer] = "!";
    memcpy(message + 1, answer, sizeof *answer);
    return send(peer, message, sizeof message, MSG_NOSIGNAL) > 0;
}

/* Give the supervisor a request that is still unanswered, or an answer that cannot wait in the socket. */
static NOINLINE int hand_over(int fd, const struct packet *packet, bool is_answer, struct timespec sent)
{
    return ASK(finish_mad, NULL, .fd = fd, .address = (uintptr_t)packet, .is_answer = is_answer,
               .sent_ns = sent.tv_sec * INT64_C(1000000000) + sent.tv_nsec);
}

/* Returns 0 if this packet must go through the supervisor. */
static ssize_t try_fast_path(int fd, struct packet *packet)
{
    struct fast_path *path = hold_fast_path(fd);
    if (!path)
        return 0;
    struct timespec sent;
    clock_gettime(CLOCK_MONOTONIC, &sent);
    enum hca_mad_fate fate = send_to_firmware(path->gate, packet);
    bool is_done = fate == HCA_MAD_ANSWERED && queue_answer(path->peer.fd, packet);
    pthread_rwlock_unlock(&lock);
    if (fate == HCA_MAD_NOT_SENT)
        return 0;
    return is_done || !hand_over(fd, packet, fate == HCA_MAD_ANSWERED, sent) ? (ssize_t)sizeof *packet : -1;
}

ssize_t write_umad(int fd, const void *buffer, size_t size)
{
    struct packet packet;
    ssize_t written = 0;
    if (size == sizeof packet && accessible((uintptr_t)buffer, size, false)) {
        memcpy(&packet, buffer, size);
        enter_critical();
        if (packet.header.timeout_ms && !packet.header.grh_present)
            written = try_fast_path(fd, &packet);
        leave_critical();
    }
    return written ?: call_device_file(fd, HCA_FILE_WRITE, buffer, size);
}

/* Returns the length of the answer behind the next token, which is 0 if the supervisor must be asked, or -1. */
static ssize_t receive_token(int fd, void *answer, int flags)
{
    char token;
    struct iovec parts[] = { { &token, 1 }, { answer, sizeof(struct packet) } };
    ssize_t length = recvmsg(fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, flags);
    if (length < 0 && errno != ECONNRESET)
        return -1;
    return length > (ssize_t)sizeof(struct packet) ? length - 1 : 0; /* hangup.c writes a few bytes too */
}

/* The same for a buffer that has no room for an answer, which must then stay queued. */
static NOINLINE ssize_t receive_bare_token(int fd)
{
    struct packet answer;
    ssize_t length = receive_token(fd, &answer, MSG_PEEK);
    if (!length && (length = receive_token(fd, &answer, 0)) > 0) /* another reader took the bare one */
        hand_over(fd, &answer, true, (struct timespec){ 0 });
    return length > 0 ? fail_posix(EINVAL) : length;
}

ssize_t read_umad(int fd, void *buffer, size_t size)
{
    ssize_t length = size < sizeof(struct packet) ? receive_bare_token(fd) : receive_token(fd, buffer, 0);
    return length ?: call_device_file(fd, HCA_FILE_READ, buffer, size);
}
