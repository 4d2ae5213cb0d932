/*
 * Keeping our descriptors off numbers that the program expects to own. For instance, one that has closed its standard
 * output may still write to it, or reopen it.
 */
#pragma once
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Returns a descriptor of ours, renumbered to `lowest` or above if there is room. */
static inline int renumber(int fd, int lowest)
{
    int moved = fd < 0 || fd >= lowest ? -1 : (int)syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, lowest);
    if (moved < 0)
        return fd;
    /* Through libc: ThreadSanitizer would take the number's next owner for a race, unless it sees this one end. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    close(fd);
    pthread_setcancelstate(cancel_state, NULL);
    return moved;
}

static inline int above_stdio(int fd)
{
    return renumber(fd, STDERR_FILENO + 1);
}
