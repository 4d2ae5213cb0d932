/*
 * In the supervisor's own process, a library that calls exit or abort must end its task and not the interpreter.
 *
 * The shim is loaded after libc there, so it cannot hide those functions. Instead it rewrites the imports of each
 * library that is linked to libibverbs, and of libstdc++, which aborts for an exception that nothing catches.
 */
#include <err.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "shim.h"

#ifdef __aarch64__
#define GOT_ENTRY R_AARCH64_GLOB_DAT
#else
#define GOT_ENTRY R_X86_64_GLOB_DAT
#endif

/* Returns only on a thread that is no task. */
__attribute__((format(printf, 2, 3))) static void end_task(bool has_failed, const char *format, ...)
{
    char how[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(how, sizeof how, format, arguments);
    va_end(arguments);
    fflush(stdout);
    while (embedder->end_task(has_failed, how))
        ;
}

static void caught_exit(int status)
{
    end_task(status, "called exit(%d)", status);
    exit(status);
}

static void caught_bare_exit(int status)
{
    end_task(status, "called _exit(%d)", status);
    _exit(status);
}

static void caught_abort(void)
{
    end_task(true, "called abort()");
    abort();
}

/* <assert.h> has it only without NDEBUG. */
extern void __assert_fail(const char *, const char *, unsigned, const char *) __attribute__((noreturn));

static void caught_assert(const char *condition, const char *file, unsigned line, const char *function)
{
    end_task(true, "failed assert(%s) at %s:%u", condition, file, line);
    __assert_fail(condition, file, line, function);
}

#define CATCH_ERR(name, warn)                                                                                          \
    static void caught_##name(int status, const char *format, ...)                                                     \
    {                                                                                                                  \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        warn(format, arguments);                                                                                       \
        va_end(arguments);                                                                                             \
        caught_exit(status);                                                                                           \
    }
CATCH_ERR(err, vwarn)
CATCH_ERR(errx, vwarnx)

static void *replacement_for(const char *name)
{
    static const struct {
        const char *name;
        void *function;
    } replacements[] = {
        { "exit", caught_exit },   { "_exit", caught_bare_exit },
        { "abort", caught_abort }, { "__assert_fail", caught_assert },
        { "err", caught_err },     { "errx", caught_errx },
    };
    for (size_t i = 0; i < COUNT_OF(replacements); i++)
        if (!strcmp(name, replacements[i].name))
            return replacements[i].function;
    return NULL;
}

static const Elf64_Phdr *segment_of(const struct dl_phdr_info *library, Elf64_Word type)
{
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == type)
            return &library->dlpi_phdr[i];
    return NULL;
}

static bool wants_catching(const struct dl_phdr_info *library, const Elf64_Dyn *entry, const char *names)
{
    for (; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED && !strcmp(names + entry->d_un.d_val, "libibverbs.so.1"))
            return true;
    return strstr(library->dlpi_name, "/libstdc++.");
}

/* The loader has made the whole pages of the RELRO segment read-only. */
static void overwrite(const struct dl_phdr_info *library, Elf64_Addr offset, void *function)
{
    const Elf64_Phdr *sealed = segment_of(library, PT_GNU_RELRO);
    size_t size = (size_t)getpagesize();
    bool is_sealed = sealed && offset >= sealed->p_vaddr && offset < ((sealed->p_vaddr + sealed->p_memsz) & -size);
    void *page = (void *)((library->dlpi_addr + offset) & -size);
    if (is_sealed && mprotect(page, size, PROT_READ | PROT_WRITE))
        return;
    *(void **)(library->dlpi_addr + offset) = function;
    if (is_sealed)
        mprotect(page, size, PROT_READ);
}

static void redirect(const struct dl_phdr_info *library, const Elf64_Xword *tags, int table, int table_size)
{
    const Elf64_Rela *relocations = (void *)tags[table];
    for (size_t i = 0; i < tags[table_size] / sizeof *relocations; i++) {
        const Elf64_Sym *symbol = (Elf64_Sym *)tags[DT_SYMTAB] + ELF64_R_SYM(relocations[i].r_info);
        bool is_import = symbol->st_shndx == SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
        void *function = is_import ? replacement_for((char *)tags[DT_STRTAB] + symbol->st_name) : NULL;
        /* A pointer among the library's data may have been changed since it was loaded. */
        if (function && (table == DT_JMPREL || ELF64_R_TYPE(relocations[i].r_info) == GOT_ENTRY))
            overwrite(library, relocations[i].r_offset, function);
    }
}

static int catch_in(struct dl_phdr_info *library, size_t size, void *is_first)
{
    static unsigned long long loads_seen; /* the loader's lock guards it */
    (void)size;
    if (*(bool *)is_first && library->dlpi_adds == loads_seen)
        return 1;
    *(bool *)is_first = false;
    loads_seen = library->dlpi_adds;

    const Elf64_Phdr *segment = segment_of(library, PT_DYNAMIC);
    if (!segment || !(segment->p_flags & PF_W)) /* whose addresses the loader could not make absolute */
        return 0;
    const Elf64_Dyn *dynamic = (void *)(library->dlpi_addr + segment->p_vaddr);
    Elf64_Xword tags[DT_NUM] = { 0 };
    for (const Elf64_Dyn *entry = dynamic; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag > 0 && entry->d_tag < DT_NUM)
            tags[entry->d_tag] = entry->d_un.d_val;
    if (wants_catching(library, dynamic, (char *)tags[DT_STRTAB])) {
        redirect(library, tags, DT_JMPREL, DT_PLTRELSZ);
        redirect(library, tags, DT_RELA, DT_RELASZ);
    }
    return 0;
}

void catch_exits(void)
{
    dl_iterate_phdr(catch_in, &(bool){ true });
}
