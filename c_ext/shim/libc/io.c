/* Reading and writing. As in sysfs, an attribute that is read from its start gives its value of that moment. */
#include "libc.h"

#include <stdarg.h>
#include <sys/ioctl.h>

/* Point `fd` at the current value. The mirror makes a new file for each, so no reader sees a mix. False if gone. */
static NOINLINE bool refresh(int fd)
{
    char text[LONGEST_TREE_PATH];
    const char *path = path_of(fd, text);
    int fresh = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fresh < 0)
        return !path || errno != ENOENT || !fail(ENODEV);
    if (checked_fd_info(fresh).identity != checked_fd_info(fd).identity) {
        lseek(fresh, lseek(fd, 0, SEEK_CUR), SEEK_SET);
        dup3(fresh, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    }
    close(fresh);
    return true;
}

ssize_t read(int fd, void *buffer, size_t size)
{
    enum kind kind = kind_of(fd);
    if (kind == DEVICE)
        return is_umad(fd) ? read_umad(fd, buffer, size) : call_device_file(fd, HCA_FILE_READ, buffer, size);
    if (kind == ATTRIBUTE && !lseek(fd, 0, SEEK_CUR) && !refresh(fd))
        return -1;
    return NEXT(read)(fd, buffer, size);
}

ssize_t __read_chk(int fd, void *buffer, size_t size, size_t room)
{
    return read(fd, buffer, within(size, room));
}

ssize_t pread(int fd, void *buffer, size_t size, off_t offset)
{
    if (!offset && kind_of(fd) == ATTRIBUTE && !refresh(fd))
        return -1;
    return NEXT(pread)(fd, buffer, size, offset);
}
ALIAS(pread64, pread);

ssize_t __pread_chk(int fd, void *buffer, size_t size, off_t offset, size_t room)
{
    return pread(fd, buffer, within(size, room), offset);
}
__typeof__(__pread_chk) __pread64_chk;
ALIAS(__pread64_chk, __pread_chk);

/* stdio calls read inside libc, where we cannot see it, so a stream gets the new value when it is rewound. */
static void refresh_stream(FILE *stream)
{
    PRESERVE_ERRNO;
    int fd = fileno_unlocked(stream);
    if (kind_of(fd) == ATTRIBUTE) {
        fflush(stream);
        refresh(fd);
    }
}

void rewind(FILE *stream)
{
    refresh_stream(stream);
    NEXT(rewind)(stream);
}

int fseek(FILE *stream, long offset, int whence)
{
    if (!offset && whence == SEEK_SET)
        refresh_stream(stream);
    return NEXT(fseek)(stream, offset, whence);
}
ALIAS(fseeko, fseek);
ALIAS(fseeko64, fseek);

ssize_t write(int fd, const void *buffer, size_t size)
{
    if (kind_of(fd) == DEVICE)
        return is_umad(fd) ? write_umad(fd, buffer, size) : call_device_file(fd, HCA_FILE_WRITE, buffer, size);
    return NEXT(write)(fd, buffer, size);
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    bool for_any_file = request == FIONBIO || request == FIOASYNC || request == FIOCLEX || request == FIONCLEX;
    if (!for_any_file && kind_of(fd) == DEVICE)
        return call_device_file(fd, HCA_FILE_IOCTL, argument, (uint32_t)request);
    return NEXT(ioctl)(fd, request, argument);
}
