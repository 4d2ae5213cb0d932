/* Allocators that free memory by raw system calls, which mman.c cannot see. They offer callbacks instead. */
#include "libc.h"

#include <dlfcn.h>

#include "pinning/pinning.h"

static void replace_pages(uintptr_t start, uintptr_t end)
{
    struct page_change change = { 0 };
    prepare_page_change(&change, start, end, PAGES_REPLACED);
    if (change.is_locked)
        finish_page_change(&change, true, 0);
}

/* ---- A sanitizer's allocator gives each large block a mapping of its own ---- */

#define SANITIZER_MMAP_THRESHOLD (128 << 10)

__attribute__((weak)) int __sanitizer_get_ownership(const void *block);
__attribute__((weak)) size_t __sanitizer_get_allocated_size(const void *block);
__attribute__((weak)) int __sanitizer_install_malloc_and_free_hooks(void (*on_malloc)(const void *, size_t),
                                                                    void (*on_free)(const void *));

static void on_sanitizer_malloc(const void *block, size_t size)
{
    (void)block, (void)size;
}

static void on_sanitizer_free(const void *block)
{
    size_t size = __sanitizer_get_ownership(block) ? __sanitizer_get_allocated_size(block) : 0;
    if (size > SANITIZER_MMAP_THRESHOLD)
        replace_pages(page_floor((uintptr_t)block), page_ceiling((uintptr_t)block + size));
}

static __attribute__((constructor)) void hook_sanitizer_free(void)
{
    if (__sanitizer_install_malloc_and_free_hooks && __sanitizer_get_ownership && __sanitizer_get_allocated_size)
        __sanitizer_install_malloc_and_free_hooks(on_sanitizer_malloc, on_sanitizer_free);
}

/* ---- UCX replaces brk and sbrk. The names and numbers are those of its ucm.h ---- */

enum { UCM_EVENT_VM_UNMAPPED = 1 << 17, UCM_EVENT_FLAG_NO_INSTALL = 1 << 24 };

struct ucm_vm_unmapped {
    uintptr_t address;
    size_t size;
};

typedef void ucm_callback(int type, const struct ucm_vm_unmapped *event, void *argument);

static void on_ucx_unmapping(int type, const struct ucm_vm_unmapped *event, void *argument)
{
    (void)type, (void)argument;
    if (event->address + event->size == (uintptr_t)__curbrk)
        replace_pages(page_ceiling(event->address), page_ceiling((uintptr_t)__curbrk));
}

void hook_ucx_brk(uintptr_t address)
{
    static atomic_bool is_subscribed;
    if (is_subscribed || address >= (uintptr_t)__curbrk || is_brk_ours())
        return;
    void *library = dlopen("libucm.so.0", RTLD_LAZY | RTLD_NOLOAD);
    int8_t (*subscribe)(int, int, ucm_callback *, void *) = library ? dlsym(library, "ucm_set_event_handler") : NULL;
    if (!subscribe)
        dlerror();
    else if (!atomic_exchange(&is_subscribed, true))
        subscribe(UCM_EVENT_VM_UNMAPPED | UCM_EVENT_FLAG_NO_INSTALL, -1, on_ucx_unmapping, NULL);
}
