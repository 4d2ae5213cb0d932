/* Another process's page protection, for copies through its /proc/self/mem descriptor, which ignores it. */
#include "platform/process.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* It bypasses libc and takes no lock, since any thread may copy, even in a signal handler. */
uint64_t permitted_bytes(int pid, uint64_t address, uint64_t length, bool is_write)
{
    char chunk[512], line[48];
    snprintf(line, sizeof line, "/proc/%d/maps", pid);
    long fd = syscall(SYS_openat, (long)AT_FDCWD, line, (long)(O_RDONLY | O_CLOEXEC)), size;
    if (fd < 0)
        return length;
    size_t used = 0;
    uint64_t start = 0;
    while (start < address + length && (size = syscall(SYS_read, fd, chunk, sizeof chunk)) > 0) {
        for (const char *next = chunk; next < chunk + size; next++) {
            if (used < sizeof line - 1)
                line[used++] = *next;
            if (*next != '\n')
                continue;
            line[used] = '\0';
            used = 0;
            char *field; /* START-END rwxp ... */
            start = strtoull(line, &field, 16);
            uint64_t end = strtoull(field + 1, &field, 16);
            if (end > address && field[is_write ? 2 : 1] == '-')
                length = start > address ? MIN(length, start - address) : 0;
        }
    }
    syscall(SYS_close, fd);
    return length;
}
