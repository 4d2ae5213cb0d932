/*
 * Regions whose pages the program gives up. A line marked `gone` loses them, and the test expects it in the finding.
 * Cases whose names begin with `correct` must get none.
 */
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "rig.h"

#define PAGE 4096
#define SIZE (1 << 20)
#define RW (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)

static struct endpoint a, b;

static char *map(void *address, size_t length, int flags, int fd)
{
    char *memory = mmap(address, length, RW, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static int file_of(size_t length)
{
    int fd = memfd_create("region", 0);
    CHECK(!ftruncate(fd, length));
    return fd;
}

static void start(void)
{
    equip(&a, open_host("node0"));
    equip(&b, open_host("node1"));
    connect_pair(&a, &b);
}

static struct ibv_mr *register_old(void *memory, size_t length)
{
    if (!a.qp)
        start();
    memset(memory, 'o', length);
    struct ibv_mr *mr = ibv_reg_mr(b.pd, memory, length, ALL_ACCESS | IBV_ACCESS_MW_BIND); /* registered */
    CHECK(mr);
    return mr;
}

static enum ibv_wc_status transfer(enum ibv_wr_opcode opcode, uint32_t rkey, const void *address, uint32_t length)
{
    struct ibv_sge sge = { (uintptr_t)a.buffer, length, a.mr->lkey };
    struct ibv_send_wr *bad, wr = { .opcode = opcode, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED };
    wr.wr.rdma.remote_addr = (uintptr_t)address;
    wr.wr.rdma.rkey = rkey;
    CHECK(!ibv_post_send(a.qp, &wr, &bad)); /* used */
    return next_completion(a.cq).status;
}

static bool is_all(const volatile char *bytes, char value, size_t length)
{
    while (length && bytes[length - 1] == value)
        length--;
    return !length;
}

static bool device_reads(const struct ibv_mr *mr, char value)
{
    memset(a.buffer, 0, mr->length);
    return !transfer(IBV_WR_RDMA_READ, mr->rkey, mr->addr, mr->length) && is_all(a.buffer, value, mr->length);
}

static void device_writes(const struct ibv_mr *mr, char value)
{
    memset(a.buffer, value, mr->length);
    CHECK(!transfer(IBV_WR_RDMA_WRITE, mr->rkey, mr->addr, mr->length));
}

/* `new` is whatever the program has in place of the region's memory. */
static void check_old_pages_are_kept(struct ibv_mr *mr, char *new)
{
    size_t length = new ? mr->length : 0;
    if (new)
        memset(new, 'n', length);
    CHECK(device_reads(mr, 'o'));
    device_writes(mr, 'w');
    CHECK(device_reads(mr, 'w') && is_all(new, 'n', length));
    CHECK(!ibv_dereg_mr(mr) && is_all(new, 'n', length));
}

static void freed(void)
{
    char *old = malloc(64 << 20);
    struct ibv_mr *mr = register_old(old, SIZE);
    free(old); /* gone */
    check_old_pages_are_kept(mr, malloc(64 << 20));
}

static void *trim_the_heap(void *unused)
{
    char *room = malloc(SIZE), *fence = malloc(SIZE), *old = malloc(2 * SIZE);
    free(room); /* for the registration's own allocations, so that `old` stays on top */
    struct ibv_mr *mr = register_old(old + SIZE, SIZE / 2);
    free(old); /* gone */
    check_old_pages_are_kept(mr, (char *)malloc(2 * SIZE) + SIZE);
    free(fence);
    return unused;
}

static void trimmed_from_the_heap(void)
{
    start();
    mallopt(M_MMAP_THRESHOLD, 4 * SIZE);
    trim_the_heap(NULL);
}

static void trimmed_from_a_threads_heap(void)
{
    pthread_t thread;
    start();
    mallopt(M_MMAP_THRESHOLD, 4 * SIZE);
    CHECK(!pthread_create(&thread, NULL, trim_the_heap, NULL) && !pthread_join(thread, NULL));
}

static void shrunk_by_realloc(void)
{
    char *old = malloc(64 << 20);
    struct ibv_mr *mr = register_old(old + 8 * SIZE, SIZE);
    CHECK(realloc(old, SIZE)); /* gone */
    check_old_pages_are_kept(mr, NULL);
}

static void unmapped(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    munmap(old, SIZE); /* gone */
    check_old_pages_are_kept(mr, map(old, SIZE, PRIVATE | MAP_FIXED_NOREPLACE, -1));
}

static void unmapped_by_a_raw_call(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    syscall(SYS_munmap, old, SIZE); /* gone */
    check_old_pages_are_kept(mr, map(old, SIZE, PRIVATE | MAP_FIXED_NOREPLACE, -1));
}

static void mapped_over(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(mmap(old, SIZE, RW, PRIVATE | MAP_FIXED, -1, 0) == old); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void remapped_over(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1), *other = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, old) == old); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void moved_and_then_unmapped(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1), *moved = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(mremap(old, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved); /* gone */
    device_writes(mr, 'm');
    CHECK(is_all(moved, 'm', SIZE));
    memset(moved, 'o', SIZE);
    check_old_pages_are_kept(mr, map(moved, SIZE, PRIVATE | MAP_FIXED, -1));
}

static void discarded(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!madvise(old, SIZE, MADV_DONTNEED) && is_all(old, 0, SIZE)); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void removed(void)
{
    char *old = map(NULL, SIZE, MAP_SHARED | MAP_ANONYMOUS, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!madvise(old, SIZE, MADV_REMOVE) && is_all(old, 0, SIZE)); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void detached(void)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    char *old = shmat(id, NULL, 0), *other = shmat(id, NULL, 0);
    CHECK(!shmctl(id, IPC_RMID, NULL));
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!shmdt(old)); /* gone */
    check_old_pages_are_kept(mr, map(old, SIZE, PRIVATE | MAP_FIXED_NOREPLACE, -1));
    CHECK(is_all(other, 'w', SIZE));
}

static void truncated(void)
{
    int fd = file_of(SIZE);
    char *old = map(NULL, SIZE, MAP_SHARED, fd);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!ftruncate(fd, 0) && !ftruncate(fd, SIZE)); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void punched_out(void)
{
    int fd = file_of(SIZE);
    char *old = map(NULL, SIZE, MAP_SHARED, fd);
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, SIZE)); /* gone */
    check_old_pages_are_kept(mr, old);
}

static void *register_the_stack(void *unused)
{
    char locals[2 * SIZE];
    (void)unused;
    return register_old(locals, SIZE);
}

static void on_the_stack_of_a_thread_that_ended(void)
{
    pthread_t thread;
    void *mr;
    CHECK(!pthread_create(&thread, NULL, register_the_stack, NULL) && !pthread_join(thread, &mr));
    check_old_pages_are_kept(mr, ((struct ibv_mr *)mr)->addr);
}

static void overlapping_regions_go_on_sharing(void)
{
    char *old = map(NULL, 8 * PAGE, PRIVATE, -1);
    struct ibv_mr *whole = register_old(old + 1, 8 * PAGE - 2), *part = register_old(old + 3 * PAGE + 5, 3 * PAGE);
    munmap(old + 2 * PAGE, 3 * PAGE); /* gone */
    memset(map(old + 2 * PAGE, 3 * PAGE, PRIVATE | MAP_FIXED, -1), 'n', 3 * PAGE);
    device_writes(whole, 'w');
    CHECK(is_all(old + 1, 'w', 2 * PAGE - 1) && is_all(old + 2 * PAGE, 'n', 3 * PAGE));
    CHECK(is_all(old + 5 * PAGE, 'w', 3 * PAGE - 1));
    CHECK(!ibv_dereg_mr(whole) && device_reads(part, 'w'));
}

static void reached_through_a_window_after_a_change_of_access(void)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, SIZE);
    struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
    munmap(old, SIZE); /* gone */
    CHECK(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_MW_BIND));
    struct ibv_mw_bind bind = { 0, IBV_SEND_SIGNALED, { mr, (uintptr_t)old + 9, PAGE, IBV_ACCESS_REMOTE_READ } };
    CHECK(!ibv_bind_mw(b.qp, mw, &bind) && !next_completion(b.cq).status);
    CHECK(!transfer(IBV_WR_RDMA_READ, mw->rkey, old + 9, PAGE) && is_all(a.buffer, 'o', PAGE));
}

/* The peer's buffer is replaced at the first message, and checked at the second. */
static void replace_the_buffer(struct endpoint *end)
{
    char *old = map(NULL, SIZE, PRIVATE, -1);
    b = *end;
    a.qp = end->qp;
    struct ibv_mr *mr = register_old(old, SIZE);
    munmap(old, SIZE); /* gone */
    memset(map(old, SIZE, PRIVATE | MAP_FIXED, -1), 'n', SIZE);
    memcpy(end->buffer, mr, sizeof *mr);
    post_receive(end, 0);
    CHECK(!post(end, IBV_WR_SEND, sizeof *mr) && !next_completion(end->cq).status);
    CHECK(!next_completion(end->cq).status && is_all(old, 'n', SIZE));
}

static struct ibv_mr peers_region(void)
{
    post_receive(&a, sizeof(struct ibv_mr));
    CHECK(!next_completion(a.cq).status);
    return *(struct ibv_mr *)a.buffer;
}

static void used_from_another_process(void)
{
    pid_t peer = fork_peer(&a, replace_the_buffer);
    struct ibv_mr mr = peers_region();
    CHECK(device_reads(&mr, 'o'));
    device_writes(&mr, 'w');
    CHECK(device_reads(&mr, 'w'));
    CHECK(!post(&a, IBV_WR_SEND, 0) && !status_of(peer));
}

static void sent_from_and_received_into(void)
{
    char *old = map(NULL, 2 * PAGE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, 2 * PAGE);
    b.buffer = old;
    b.mr = mr;
    post_receive(&b, PAGE);
    munmap(old, 2 * PAGE); /* gone */
    memset(a.buffer, 's', PAGE);
    CHECK(!transfer(IBV_WR_SEND, 0, NULL, PAGE) && !next_completion(b.cq).status);
    post_receive(&a, 2 * PAGE);
    CHECK(!post(&b, IBV_WR_SEND, 2 * PAGE) && !next_completion(a.cq).status);
    CHECK(is_all(a.buffer, 's', PAGE) && is_all(a.buffer + PAGE, 'o', PAGE));
}

static void *unmap(void *old)
{
    munmap(old, SIZE); /* gone */
    return NULL;
}

static void unmapped_on_a_small_stack(void)
{
    pthread_t thread;
    pthread_attr_t attributes;
    struct ibv_mr *mr = register_old(map(NULL, SIZE, PRIVATE, -1), SIZE);
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, 24 << 10));
    CHECK(!pthread_create(&thread, &attributes, unmap, mr->addr) && !pthread_join(thread, NULL));
    check_old_pages_are_kept(mr, NULL);
}

static atomic_bool is_done;

static void *replace_page_by_page(void *old)
{
    for (char *page = old; page < (char *)old + SIZE; page += PAGE) {
        CHECK(!madvise(page, PAGE, MADV_DONTNEED)); /* gone */
        memset(page, 'n', PAGE);
    }
    is_done = true;
    return NULL;
}

static void replaced_while_in_use(void)
{
    pthread_t thread;
    char *old = map(NULL, SIZE, PRIVATE, -1), value = 0;
    struct ibv_mr *mr = register_old(old, SIZE);
    CHECK(!pthread_create(&thread, NULL, replace_page_by_page, old));
    for (bool is_last = false; !is_last; value = (value + 1) % 'n') {
        is_last = is_done;
        device_writes(mr, value);
        CHECK(device_reads(mr, value));
    }
    CHECK(!pthread_join(thread, NULL) && is_all(old, 'n', SIZE));
}

static long resident_pages(void)
{
    long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(fscanf(statm, "%*d %ld", &pages) == 1 && !fclose(statm));
    return pages;
}

static void correct_lazy_cache(void)
{
    size_t length = 32 * SIZE;
    char *old = map(NULL, length + PAGE, PRIVATE, -1);
    struct ibv_mr *mr = register_old(old, length + PAGE), *other = register_old(map(NULL, length, PRIVATE, -1), length);
    munmap(old + PAGE, length);
    munmap(other->addr, length);
    CHECK(!transfer(IBV_WR_RDMA_READ, mr->rkey, old, PAGE) && is_all(a.buffer, 'o', PAGE));
    long before = resident_pages();
    CHECK(!ibv_dereg_mr(mr) && (before - resident_pages()) * PAGE > 24 * SIZE);
    CHECK(!ibv_close_device(b.context) && (before - resident_pages()) * PAGE > 56 * SIZE);
}

static void correct_reuse_of_a_block_that_stayed_in_the_heap(void)
{
    start();
    char *old = malloc(3 * PAGE), *above = malloc(3 * PAGE);
    struct ibv_mr *mr = register_old(old, 3 * PAGE);
    free(old);
    char *new = malloc(3 * PAGE);
    device_writes(mr, 'w');
    CHECK(above && new == mr->addr &&is_all(new, 'w', 3 * PAGE));
}

static void check_still_the_programs(struct ibv_mr *mr)
{
    device_writes(mr, 'w');
    CHECK(is_all(mr->addr, 'w', mr->length));
}

static void correct_calls_that_leave_the_pages(void)
{
    char *shared = map(NULL, SIZE, MAP_SHARED, file_of(SIZE)), *private = map(NULL, 2 * SIZE, PRIVATE, -1);
    struct ibv_mr *of_shared = register_old(shared, SIZE), *of_private = register_old(private, SIZE);
    CHECK(!madvise(shared, SIZE, MADV_DONTNEED));
    CHECK(!madvise(private, SIZE, MADV_FREE) && !madvise(private, SIZE, MADV_PAGEOUT) && device_reads(of_private, 'o'));
    CHECK(mremap(private, 2 * SIZE, SIZE, MREMAP_MAYMOVE) == private);
    REFUSED(mmap(private, SIZE, RW, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED, EBADF);
    REFUSED(munmap(private + 1, SIZE), EINVAL);
    pid_t child = fork();
    if (!child)
        _exit(munmap(private, SIZE));
    CHECK(!status_of(child));
    check_still_the_programs(of_shared);
    check_still_the_programs(of_private);
}

static void correct_change_of_protection(void)
{
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        char *memory = map(NULL, SIZE, sharing | MAP_ANONYMOUS, -1);
        struct ibv_mr *mr = register_old(memory, SIZE);
        CHECK(!mprotect(memory, SIZE, PROT_NONE) && device_reads(mr, 'o') && !mprotect(memory, SIZE, PROT_READ));
        check_still_the_programs(mr);
    }
}

static void correct_but_another_process_truncates_the_file(void)
{
    int fd = file_of(PAGE);
    struct ibv_mr *mr = register_old(map(NULL, PAGE, MAP_SHARED, fd), PAGE);
    pid_t child = fork();
    if (!child)
        _exit(ftruncate(fd, 0));
    CHECK(!status_of(child) && transfer(IBV_WR_RDMA_WRITE, mr->rkey, mr->addr, PAGE));
}

static void correct_but_libc_cannot_be_changed(void)
{
    enum { SET_MDWE = 65, GET_MDWE, REFUSE_EXEC_GAIN = 1 };
    if (!prctl(GET_MDWE, 0, 0, 0, 0)) { /* It fails before Linux 6.3. */
        CHECK(!prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0));
        CHECK(!execl("/proc/self/exe", "regions", __func__, NULL));
    }
    struct ibv_mr *mr = register_old(map(NULL, SIZE, PRIVATE, -1), SIZE);
    check_still_the_programs(mr);
    if (prctl(GET_MDWE, 0, 0, 0, 0) > 0)
        CHECK(!munmap(mr->addr, SIZE) && transfer(IBV_WR_RDMA_WRITE, mr->rkey, mr->addr, PAGE));
}

static struct ibv_mr *unused_region;
static pthread_t writer;
static _Atomic pid_t writer_id;

static void *write_to_peer(void *unused)
{
    writer_id = gettid();
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, PAGE) && !next_completion(a.cq).status);
    return unused;
}

static bool is_asleep(pid_t thread)
{
    char path[64], state = 0;
    sprintf(path, "/proc/self/task/%d/stat", thread);
    FILE *stat = fopen(path, "r");
    return !stat || (fscanf(stat, "%*d %*s %c", &state) == 1 && !fclose(stat) && state == 'S');
}

/* It stands for a thread in free, whose lock fork would take next. A first write to a peer waits for the fork. */
static void unmap_behind_a_write(void)
{
    if (!unused_region)
        return;
    CHECK(!pthread_create(&writer, NULL, write_to_peer, NULL));
    while (!writer_id || !is_asleep(writer_id))
        sched_yield();
    CHECK(!munmap(unused_region->addr, SIZE));
}

static void await_a_message(struct endpoint *end)
{
    post_receive(end, 0);
    CHECK(!next_completion(end->cq).status);
}

static void correct_unmapping_during_a_fork(void)
{
    CHECK(!pthread_atfork(unmap_behind_a_write, NULL, NULL));
    pid_t peer = fork_peer(&a, await_a_message);
    b = a;
    unused_region = register_old(map(NULL, SIZE, PRIVATE, -1), SIZE);
    pid_t child = fork();
    if (!child)
        _exit(0);
    CHECK(!status_of(child) && !pthread_join(writer, NULL));
    CHECK(!post(&a, IBV_WR_SEND, 0) && !status_of(peer));
}

static atomic_bool is_listing;

/* It stands for dlclose, which holds the list of libraries while it waits for a thread that is in free. */
static int wait_while_listing(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)library, (void)size, (void)unused;
    for (is_listing = true; !is_done;)
        sched_yield();
    return 1;
}

static void *list_libraries(void *unused)
{
    dl_iterate_phdr(wait_while_listing, NULL);
    return unused;
}

static void correct_unmapping_while_libraries_are_listed(void)
{
    pthread_t thread;
    struct ibv_mr *mr = register_old(map(NULL, SIZE, PRIVATE, -1), SIZE);
    CHECK(!pthread_create(&thread, NULL, list_libraries, NULL));
    while (!is_listing)
        sched_yield();
    CHECK(!munmap(mr->addr, SIZE));
    is_done = true;
    CHECK(!pthread_join(thread, NULL));
}

/* Many regions at random, against a model in which each page is the program's or has been replaced. */
static void scattered(void)
{
    enum { PAGES = SIZE / PAGE, REGIONS = 200 };
    char *old = map(NULL, SIZE, PRIVATE, -1);
    bool is_replaced[PAGES] = { 0 };
    struct ibv_mr *mrs[REGIONS];
    for (int i = 0; i < REGIONS; i++)
        mrs[i] = register_old(old + rand() % (SIZE - 9 * PAGE), 1 + rand() % (9 * PAGE));
    for (int i = 0; i < REGIONS; i += 3) {
        int page = rand() % (PAGES - 1);
        CHECK(!madvise(old + page * PAGE, 2 * PAGE, MADV_DONTNEED) && !ibv_dereg_mr(mrs[i])); /* gone */
        is_replaced[page] = is_replaced[page + 1] = true;
        mrs[i] = NULL;
    }
    for (int i = 0; i < REGIONS; i++)
        CHECK(!mrs[i] || device_reads(mrs[i], 'o'));
    for (int i = 0; i < REGIONS; i++)
        if (mrs[i])
            device_writes(mrs[i], 'w');
    for (int page = 0; page < PAGES; page++)
        CHECK(!is_replaced[page] || is_all(old + page * PAGE, 0, PAGE));
}

static void correct_refusal_of_what_cannot_be_pinned(void)
{
    char *short_file = map(NULL, 5 * PAGE, MAP_SHARED, file_of(3 * PAGE));
    char *no_access = mmap(NULL, PAGE, PROT_NONE, PRIVATE, -1, 0);
    register_old(short_file, 3 * PAGE);
    REFUSED(!ibv_reg_mr(b.pd, short_file + 1, 5 * PAGE - 1, 0), EFAULT);
    printf("%p is past the end of its file\n", short_file + 3 * PAGE);
    REFUSED(!ibv_reg_mr(b.pd, no_access, PAGE, 0), EFAULT);
    printf("%p cannot be read\n", no_access);

    /* Most kernels map the clock's pages as they do a device's. */
    char line[256], *start = NULL, *address, dash;
    for (FILE *maps = fopen("/proc/self/smaps", "r"); fgets(line, sizeof line, maps);) {
        if (sscanf(line, "%p%c", &address, &dash) == 2 && dash == '-')
            start = address;
        if (!strncmp(line, "VmFlags: rd", 11) && strstr(line, " io ")) {
            REFUSED(!ibv_reg_mr(b.pd, start, PAGE, 0), EFAULT);
            printf("%p is a device's\n", start);
        }
    }
}

const struct test_case cases[] = {
    CASE(freed),
    CASE(trimmed_from_the_heap),
    CASE(trimmed_from_a_threads_heap),
    CASE(shrunk_by_realloc),
    CASE(unmapped),
    CASE(unmapped_by_a_raw_call),
    CASE(mapped_over),
    CASE(remapped_over),
    CASE(moved_and_then_unmapped),
    CASE(discarded),
    CASE(removed),
    CASE(detached),
    CASE(truncated),
    CASE(punched_out),
    CASE(on_the_stack_of_a_thread_that_ended),
    CASE(overlapping_regions_go_on_sharing),
    CASE(reached_through_a_window_after_a_change_of_access),
    CASE(used_from_another_process),
    CASE(sent_from_and_received_into),
    CASE(unmapped_on_a_small_stack),
    CASE(replaced_while_in_use),
    CASE(scattered),
    CASE(correct_lazy_cache),
    CASE(correct_reuse_of_a_block_that_stayed_in_the_heap),
    CASE(correct_calls_that_leave_the_pages),
    CASE(correct_change_of_protection),
    CASE(correct_but_another_process_truncates_the_file),
    CASE(correct_but_libc_cannot_be_changed),
    CASE(correct_unmapping_during_a_fork),
    CASE(correct_unmapping_while_libraries_are_listed),
    CASE(correct_refusal_of_what_cannot_be_pinned),
    { 0 },
};
