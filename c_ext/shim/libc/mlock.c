/*
 * mlockall locks the program's memory, and not the address space that we reserve. The kernel would fill all of that, or
 * count it against RLIMIT_MEMLOCK and refuse. So the mappings are locked one by one.
 */
#include "libc.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "pinning/pinning.h"

/* These sanitizers make mlockall do nothing, for the sake of their own reservations. */
__attribute__((weak)) void __asan_init(void), __tsan_init(void);

static size_t visit(uintptr_t from, uintptr_t to, const int *lock_flags)
{
    if (from >= to)
        return 0;
    if (lock_flags) /* Like mlockall, ignore pages that cannot be brought in. */
        syscall(*lock_flags ? SYS_mlock2 : SYS_mlock, from, to - from, *lock_flags);
    return to - from;
}

/* Returns the size of the program's mappings, or 0 and errno. Given flags for mlock2, it also locks them. */
static size_t visit_mappings(const int *lock_flags)
{
    uintptr_t table_start = page_ceiling((uintptr_t)fd_table),
              table_end = page_floor((uintptr_t)(fd_table + MAX_TRACKED_FDS));
    size_t total = 0;
    FOR_EACH_MAPPING (mapping)
        if (!mapping.is_arena)
            total += visit(mapping.start, MIN(mapping.end, table_start), lock_flags) +
                     visit(MAX(mapping.start, table_end), mapping.end, lock_flags);
    return total;
}

/* As the kernel judges mlockall. */
static bool may_lock(size_t bytes)
{
    struct rlimit limit;
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = { 0 };
    getrlimit(RLIMIT_MEMLOCK, &limit);
    syscall(SYS_capget, &(struct __user_cap_header_struct){ _LINUX_CAPABILITY_VERSION_3, 0 }, held);
    if (bytes <= limit.rlim_cur || held[0].effective & CAP_TO_MASK(CAP_IPC_LOCK))
        return true;
    errno = limit.rlim_cur ? ENOMEM : EPERM;
    return false;
}

int mlockall(int flags)
{
    if (!(flags & MCL_CURRENT) || flags & ~(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) || __asan_init || __tsan_init)
        return NEXT(mlockall)(flags);
    size_t bytes = visit_mappings(NULL);
    if (!bytes) /* A daemon's chroot has no /proc, and most daemons have no arena. */
        return first_own_id == NOT_JOINED && !embedder ? NEXT(mlockall)(flags) : -1;
    if (!may_lock(bytes))
        return -1;
    if (flags & MCL_FUTURE ? NEXT(mlockall)(flags & ~MCL_CURRENT) : munlockall()) /* which ends an earlier MCL_FUTURE */
        return -1;
    return visit_mappings(&(int){ flags & MCL_ONFAULT ? MLOCK_ONFAULT : 0 }) ? 0 : -1;
}
