#include <errno.h>
#include <fcntl.h>
#include <hca/proc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static long call_keeping_errno(long number, long a, long b, long c)
{
    int saved_errno = errno;
    long result = syscall(number, a, b, c);
    errno = saved_errno;
    return result;
}

int hca_proc_open(const char *path)
{
    return (int)syscall(SYS_openat, (long)AT_FDCWD, path, (long)(O_RDONLY | O_CLOEXEC));
}

void hca_mappings_close(struct hca_mapping *mapping)
{
    call_keeping_errno(SYS_close, mapping->file.fd, 0, 0);
}

bool hca_proc_next_line(struct hca_proc_file *file, char *line, size_t size)
{
    for (size_t length = 0;;) {
        if (file->taken == file->filled) {
            long count = call_keeping_errno(SYS_read, file->fd, (long)file->buffer, sizeof(file->buffer));
            if (count <= 0)
                return false;
            file->taken = 0;
            file->filled = (size_t)count;
        }
        char next = file->buffer[file->taken++];
        line[length] = next == '\n' || length == size - 1 ? '\0' : next;
        if (next == '\n')
            return true;
        length += length < size - 1;
    }
}

/* The kernel backs these with files that no program can open. */
static bool names_plain_memory(const char *name)
{
    static const char *const prefixes[] = { "/dev/zero", "/SYSV", "/anon_hugepage", "[", NULL };
    for (const char *const *prefix = prefixes; *prefix; prefix++)
        if (!strncmp(name, *prefix, strlen(*prefix)))
            return true;
    return false;
}

/* START-END rwxp OFFSET MAJOR:MINOR INODE NAME */
bool hca_mappings_next(struct hca_mapping *mapping)
{
    char line[128], *field;
    if (!hca_proc_next_line(&mapping->file, line, sizeof(line)))
        return false;
    mapping->start = strtoul(line, &field, 16);
    mapping->end = strtoul(field + 1, &field, 16);
    mapping->is_readable = field[1] == 'r';
    mapping->is_writable = field[2] == 'w';
    mapping->is_shared = field[4] == 's';
    mapping->offset = strtoul(field + 5, &field, 16);
    unsigned major = (unsigned)strtoul(field, &field, 16);
    mapping->device = makedev(major, (unsigned)strtoul(field + 1, &field, 16));
    mapping->inode = strtoul(field, &field, 10);
    const char *name = field + strspn(field, " ");
    mapping->is_truncatable = mapping->inode && !names_plain_memory(name);
    mapping->is_arena = !strcmp(name, "/memfd:hca-emu (deleted)");
    return true;
}
