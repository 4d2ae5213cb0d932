/* Reading /proc/self/maps and pagemap, without malloc or stdio streams. */
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "pinning.h"

#define PAGEMAP_ENTRIES 128
#define PAGEMAP_FILE_OR_SHARED (UINT64_C(1) << 61)

long mappings_open(void)
{
    return with_errno(KERNEL(openat, AT_FDCWD, (long)"/proc/thread-self/maps", O_CLOEXEC));
}

void mappings_close(struct mapping *mapping)
{
    KERNEL(close, mapping->reader.fd);
}

/* A line that is too long is truncated. */
static bool read_line(struct mapping *mapping, char *line, size_t size)
{
    __auto_type reader = &mapping->reader;
    for (size_t length = 0;;) {
        if (reader->taken == reader->filled) {
            long count = KERNEL(read, reader->fd, (long)reader->buffer, sizeof reader->buffer);
            if (count <= 0)
                return false;
            reader->taken = 0;
            reader->filled = count;
        }
        char next = reader->buffer[reader->taken++];
        if (next == '\n') {
            line[length] = '\0';
            return true;
        }
        if (length < size - 1)
            line[length++] = next;
    }
}

/* The kernel backs these with files that no program can open. */
static bool names_plain_memory(const char *name)
{
    static const char *const prefixes[] = { "/dev/zero", "/SYSV", "/anon_hugepage", "[" };
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (!strncmp(name, prefixes[i], strlen(prefixes[i])))
            return true;
    return false;
}

bool mappings_next(struct mapping *mapping)
{
    char line[128], permissions[5];
    unsigned major, minor;
    int name;
    if (!read_line(mapping, line, sizeof line) ||
        sscanf(line, "%lx-%lx %4s %lx %x:%x %lu %n", &mapping->start, &mapping->end, permissions, &mapping->offset,
               &major, &minor, &mapping->inode, &name) != 7)
        return false;
    mapping->is_readable = permissions[0] == 'r';
    mapping->is_writable = permissions[1] == 'w';
    mapping->is_shared = permissions[3] == 's';
    mapping->is_truncatable = mapping->inode && !names_plain_memory(line + name);
    mapping->is_arena = !strcmp(line + name, "/memfd:hca-emu (deleted)");
    mapping->device = makedev(major, minor);
    return true;
}

/* For a short range this is much quicker than the list of mappings. False if unsure. */
static bool is_anonymous(uintptr_t start, uintptr_t end)
{
    uint64_t entries[PAGEMAP_ENTRIES] = { 0 }, flags = 0;
    size_t count = (end - start) / getpagesize();
    if (count > PAGEMAP_ENTRIES)
        return false;
    long fd = KERNEL(openat, AT_FDCWD, (long)"/proc/thread-self/pagemap", O_CLOEXEC);
    if (is_error(fd))
        return false;
    long length = KERNEL(pread64, fd, (long)entries, count * sizeof *entries, start / getpagesize() * sizeof *entries);
    KERNEL(close, fd);
    for (size_t i = 0; i < count; i++)
        flags |= entries[i];
    return length > 0 && !(flags & PAGEMAP_FILE_OR_SHARED);
}

bool has_truncatable_pages(uintptr_t start, uintptr_t end)
{
    if (is_anonymous(start, end))
        return false;
    FOR_EACH_MAPPING (mapping) {
        if (mapping.start >= end)
            break;
        if (mapping.end > start && mapping.is_truncatable)
            return true;
    }
    return false;
}
