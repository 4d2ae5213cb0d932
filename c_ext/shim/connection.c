/* The process's one connection to the supervisor, made at its first request. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "shim.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
int connection_fd = -1;
pid_t supervisor_pid;

union fd_space {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(HCA_MAX_MESSAGE_FDS * sizeof(int))];
};

static void lock_connection(void)
{
    lock_critical(&lock);
}

static void unlock_connection(void)
{
    unlock_critical(&lock);
}

/* The supervisor learns of an exec by the hang-up, so a child must not keep the socket open. */
static void drop_connection_in_child(void)
{
    if (is_still_private(connection_fd))
        close_private(connection_fd);
    connection_fd = -1;
    unlock_connection();
}

static void watch_forks(void)
{
    pthread_atfork(lock_connection, unlock_connection, drop_connection_in_child);
}

static int dial(int *connected)
{
    const char *path = getenv("HCA_EMU_SOCKET");
    if (!path)
        return ENOSYS; /* as libibverbs says on a kernel without RDMA */
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);

    int fd = above_stdio(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return errno;
    if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof address))) {
        int err = errno == EACCES ? EACCES : EIO;
        close(fd);
        return err;
    }
    *connected = fd;
    return 0;
}

static int connect_to_supervisor(void)
{
    int err = dial(&connection_fd);
    if (err)
        return err;
    connection_fd = keep_private(connection_fd);
    struct ucred supervisor = { 0 };
    socklen_t size = sizeof supervisor;
    getsockopt(connection_fd, SOL_SOCKET, SO_PEERCRED, &supervisor, &size);
    supervisor_pid = supervisor.pid;
    return 0;
}

static int send_request(int fd, struct message *request)
{
    union fd_space space = { 0 };
    struct iovec text = { request->text, request->length };
    struct msghdr header = { .msg_iov = &text, .msg_iovlen = 1 };
    if (request->fd_count) {
        size_t size = request->fd_count * sizeof(int);
        header.msg_control = &space;
        header.msg_controllen = CMSG_SPACE(size);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        *rights = (struct cmsghdr){ .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
        memcpy(CMSG_DATA(rights), request->fds, size);
    }
    if (TEMP_FAILURE_RETRY(sendmsg(fd, &header, MSG_NOSIGNAL)) >= 0)
        return 0;
    return errno == EBADF ? EBADF : EIO;
}

static int receive_reply(int fd, struct message *reply)
{
    union fd_space space;
    struct iovec text = { reply->text, sizeof reply->text - 1 };
    struct msghdr header = { .msg_iov = &text, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space };
    ssize_t length = TEMP_FAILURE_RETRY(recvmsg(fd, &header, MSG_CMSG_CLOEXEC));
    if (length <= 0)
        return EIO;
    reply->length = length;
    reply->text[length] = '\0';

    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    reply->fd_count = rights ? (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    if (rights)
        memcpy(reply->fds, CMSG_DATA(rights), reply->fd_count * sizeof(int));
    for (unsigned i = 0; i < reply->fd_count; i++)
        reply->fds[i] = above_stdio(reply->fds[i]);
    if (!(header.msg_flags & MSG_CTRUNC))
        return 0;
    while (reply->fd_count)
        close(reply->fds[--reply->fd_count]);
    return EMFILE;
}

int exchange(struct message *message)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (embedder)
        return exchange_in_process(message);

    enter_critical();
    pthread_once(&once, watch_forks);
    lock_connection();
    /* A program that closes every descriptor by raw system calls may since have reused the number. */
    int err = is_still_private(connection_fd) ? 0 : connect_to_supervisor();
    if (!err)
        err = send_request(connection_fd, message) ?: receive_reply(connection_fd, message);
    unlock_connection();
    leave_critical();
    return err;
}

int exchange_once(struct message *message)
{
    int fd = -1;
    enter_critical();
    int err = dial(&fd);
    if (!err) {
        err = send_request(fd, message) ?: receive_reply(fd, message);
        close(fd);
    }
    leave_critical();
    return err;
}
