/* Reading /proc with bare system calls, which take no lock, never call malloc and are not seen by a sanitizer. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

struct hca_proc_file {
    int fd;
    size_t taken, filled;
    char buffer[1024];
};

/* A line of a maps file. */
struct hca_mapping {
    size_t start, end, offset;
    bool is_readable, is_writable, is_shared;
    bool is_truncatable; /* of a file, and not just of shared memory */
    bool is_arena;       /* a shared fabric's memory */
    dev_t device;
    ino_t inode;
    struct hca_proc_file file;
};

int hca_proc_open(const char *path); /* The only one of these that may change errno. */
bool hca_proc_next_line(struct hca_proc_file *file, char *line, size_t size); /* A line that is too long is cut. */
bool hca_mappings_next(struct hca_mapping *mapping);
void hca_mappings_close(struct hca_mapping *mapping);

/* Loops over a maps file in order of address. If that cannot be opened, the body never runs and errno says why. */
#define FOR_EACH_MAPPING_IN(path, name)                                                                                \
    for (__attribute__((cleanup(hca_mappings_close))) struct hca_mapping name = { .file.fd = hca_proc_open(path) };    \
         hca_mappings_next(&name);)
