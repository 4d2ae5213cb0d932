/*
 * Replacing a function even for libc's own calls of it. Symbol interposition cannot do that, so its first instructions
 * are overwritten with a jump. The original is lost, which suits functions that only make a system call.
 */
#include "libc.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "pinning/pinning.h"

#if defined(__x86_64__)

#define JUMP_CODE { 0xff, 0x25, 0x02, 0x00, 0x00, 0x00, 0xcc, 0xcc } /* jmp *2(%rip) */

long kernel_call(long number, const long arguments[6])
{
    register long r10 __asm__("r10"), r8 __asm__("r8"), r9 __asm__("r9");
    long a = arguments[0], b = arguments[1], c = arguments[2], d = arguments[3], e = arguments[4], f = arguments[5];
    r10 = d, r8 = e, r9 = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

#elif defined(__aarch64__)

#define JUMP_CODE { 0x50, 0x00, 0x00, 0x58, 0x00, 0x02, 0x1f, 0xd6 } /* ldr x16, .+8; br x16 */

long kernel_call(long number, const long arguments[6])
{
    register long x0 __asm__("x0"), x1 __asm__("x1"), x2 __asm__("x2"), x3 __asm__("x3"), x4 __asm__("x4"),
        x5 __asm__("x5"), x8 __asm__("x8");
    long a = arguments[0], b = arguments[1], c = arguments[2], d = arguments[3], e = arguments[4], f = arguments[5];
    x0 = a, x1 = b, x2 = c, x3 = d, x4 = e, x5 = f, x8 = number;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8) : "memory");
    return x0;
}

#else

#define JUMP_CODE { 0 } /* libc is left as it is */

long kernel_call(long number, const long arguments[6])
{
    PRESERVE_ERRNO;
    const long *a = arguments;
    long result = NEXT(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    return result == -1 ? -errno : result;
}

#endif

struct jump {
    unsigned char code[8];
    void *target;
};

static bool is_as_in_file(const char *function, const Dl_info *libc, long fd)
{
    char original[sizeof(struct jump)] = { 0 };
    KERNEL(pread64, fd, (long)original, sizeof original, function - (char *)libc->dli_fbase);
    return !memcmp(function, original, sizeof original);
}

/*
 * Every process pays for this as it starts, so the protection changes once for all. Null functions are skipped.
 * ThreadSanitizer has no writable shadow for code.
 */
__attribute__((no_sanitize_thread)) static bool write_jumps(char **functions, const struct patch *patches, size_t count)
{
    struct jump jump = { JUMP_CODE, NULL };
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (size_t i = 0; i < count; i++)
        if (functions[i]) {
            start = MIN(start, page_floor((uintptr_t)functions[i]));
            end = MAX(end, (uintptr_t)functions[i] + sizeof jump);
        }
    if (!jump.code[0] || !end || KERNEL(mprotect, start, end - start, PROT_READ | PROT_WRITE | PROT_EXEC))
        return false;
    for (size_t i = 0; i < count; i++)
        if (functions[i]) {
            jump.target = patches[i].replacement;
            *(volatile struct jump *)functions[i] = jump;
            __builtin___clear_cache(functions[i], functions[i] + sizeof jump);
        }
    KERNEL(mprotect, start, end - start, PROT_READ | PROT_EXEC);
    return true;
}

/*
 * UCX, libfabric and Open MPI patch the same functions. They may overwrite our jumps, and we leave theirs alone. Either
 * way their replacements end by calling syscall(), which we interpose.
 */
bool patch_libc(const struct patch *patches, size_t count)
{
    Dl_info libc;
    char *functions[count];
    void *handle = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return false;
    long fd = dladdr(dlsym(handle, patches->name), &libc) ? KERNEL(openat, AT_FDCWD, (long)libc.dli_fname, O_CLOEXEC)
                                                          : -ENOENT;
    for (size_t i = 0; i < count; i++) {
        char *function = dlsym(handle, patches[i].name);
        functions[i] = function && !is_error(fd) && is_as_in_file(function, &libc, fd) ? function : NULL;
    }
    KERNEL(close, fd);
    dlclose(handle);
    return write_jumps(functions, patches, count);
}

bool jumps_to(const void *function, void *replacement)
{
    return !memcmp(function, &(struct jump){ JUMP_CODE, replacement }, sizeof(struct jump));
}
