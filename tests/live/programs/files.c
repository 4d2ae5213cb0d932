/* sysfs and /dev/infiniband, through each of libc's ways to a file. */
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "rig.h"

#define PORT "/sys/class/infiniband/hca0/ports/1"
#define REAL_PORT "/sys/devices/virtual/infiniband/hca0/ports/1"

/* Values that the compiler cannot see make a fortified build call the checking functions. */
static volatile int read_only = O_RDONLY;
static volatile size_t room = 63;

static bool holds(int fd, const char *expected)
{
    char text[64] = "";
    return read(fd, text, room) > 0 && !strcmp(text, expected);
}

static void every_way_to_a_path_leads_there(void)
{
    char text[PATH_MAX] = "";
    struct stat status;
    struct statx extended;
    CHECK(holds(open(PORT "/state", read_only), "4: ACTIVE\n"));
    CHECK(holds(openat(open("/sys", O_RDONLY), "./class//infiniband/hca0/node_type", read_only), "1: CA\n"));
    CHECK(holds(openat(open(PORT, O_PATH), "../1/link_layer", O_RDONLY), "InfiniBand\n"));
    CHECK(fgets(text, 16, fopen("/sys/class/misc/rdma_cm/abi_version", "r")) && !strcmp(text, "4\n"));
    CHECK(!stat("/sys/class/infiniband/hca0", &status) && S_ISDIR(status.st_mode));
    CHECK(!lstat("/sys/class/infiniband/hca0", &status) && S_ISLNK(status.st_mode));
    CHECK(!stat("/dev/infiniband/uverbs0", &status) && S_ISCHR(status.st_mode) && status.st_rdev == makedev(231, 192));
    CHECK(!statx(AT_FDCWD, "/dev/infiniband/umad0", 0, STATX_TYPE, &extended) && S_ISCHR(extended.stx_mode));
    CHECK(!access("/dev/infiniband/rdma_cm", R_OK | W_OK) && !euidaccess(PORT "/lid", R_OK));
    CHECK(readlink("/sys/class/infiniband/hca0", text, room) == strlen("../../devices/virtual/infiniband/hca0"));
    CHECK(realpath(PORT, text) && !strcmp(text, REAL_PORT) && !strcmp(realpath(PORT, NULL), REAL_PORT));

    CHECK(!chdir(PORT) && !strcmp(getcwd(text, room), REAL_PORT));
    CHECK(holds(open("pkeys/0", O_RDONLY), "0xffff\n"));
    CHECK(!stat("../../../../../../../dev/null", &status) && status.st_rdev == makedev(1, 3));
    CHECK(!chdir("/") && holds(open("sys/class/infiniband_mad/umad0/ibdev", O_RDONLY), "hca0\n"));

    REFUSED(open(PORT "/colour", O_RDONLY) < 0, ENOENT);
    REFUSED(open(PORT "/lid/", O_RDONLY) < 0, ENOTDIR);
    REFUSED(open(PORT "/lid", O_WRONLY) < 0, EACCES);
    REFUSED(!fopen(PORT "/lid", "a"), EACCES);
}

static int is_ours(const struct dirent *entry)
{
    return !strncmp(entry->d_name, "infiniband", strlen("infiniband"));
}

static void listings_have_the_tree_beside_the_machines_own(void)
{
    struct dirent **names, *entry;
    CHECK(scandir("/sys/class", &names, is_ours, alphasort) == 3 && !strcmp(names[2]->d_name, "infiniband_verbs"));
    CHECK(scandir(PORT "/pkeys", &names, NULL, NULL) == 128 + 2);

    glob_t found;
    CHECK(!glob("/sys/*/infinib*/*/ports/?/gids/0", 0, NULL, &found) && found.gl_pathc == 1);
    CHECK(!glob("/dev/nul?", GLOB_APPEND, NULL, &found) && found.gl_pathc == 2);

    DIR *directory = opendir("/dev");
    for (int pass = 0; pass < 2; pass++, rewinddir(directory)) {
        int ours = 0, null = 0;
        while ((entry = readdir(directory)))
            ours += is_ours(entry), null += !strcmp(entry->d_name, "null");
        CHECK(ours == 1 && null == 1);
    }
    for (directory = opendir("/dev/infiniband"); (entry = readdir(directory));)
        CHECK(entry->d_type == (entry->d_name[0] == '.' ? DT_DIR : DT_CHR));
}

static void an_open_attribute_is_current_whenever_it_is_read_from_its_start(void)
{
    int fd = open(PORT "/state", O_RDONLY), copy = dup(fd);
    FILE *stream = fopen(PORT "/counters/port_xmit_packets", "r");
    long packets;
    CHECK(holds(fd, "4: ACTIVE\n") && fscanf(stream, "%ld", &packets) == 1 && packets == 0);

    struct endpoint a = { 0 }, b = { 0 };
    connect_pair(&a, &b);
    send_one(&a, &b);
    rewind(stream);
    CHECK(fscanf(stream, "%ld", &packets) == 1 && packets == 1);

    char text[64] = "";
    CHECK(!setenv("HCA_EMU_HOST", "node0", true) && !system("hca-emu ctl link node0 down"));
    CHECK(!lseek(fd, 0, SEEK_SET) && holds(fd, "1: DOWN\n"));
    CHECK(pread(copy, text, room, 0) > 0 && !strcmp(text, "1: DOWN\n"));
}

static void a_device_file_is_one_through_dup_and_fork_and_not_after_close(void)
{
    struct stat status;
    int fd = open("/dev/infiniband/rdma_cm", O_RDWR | O_NONBLOCK);
    CHECK(fcntl(fd, F_GETFL) & O_NONBLOCK && !fcntl(fd, F_GETFD) && !readable(fd, 0));
    int copies[] = { dup(fd), dup2(fd, 50), fcntl(fd, F_DUPFD_CLOEXEC, 60) };
    CHECK(!close(fd));

    pid_t child = fork();
    for (int i = 0; i < 3; i++) {
        CHECK(!fstat(copies[i], &status) && S_ISCHR(status.st_mode) && major(status.st_rdev) == 10);
        REFUSED(write(copies[i], "?", 1) < 0, EINVAL);
        REFUSED(ioctl(copies[i], FIONREAD, &fd) < 0, ENOTTY);
    }
    if (!child)
        _exit(0);
    CHECK(!status_of(child));

    int ends[2];
    CHECK(!pipe(ends) && dup2(ends[1], 50) == 50 && write(50, "mine", 4) == 4 && holds(ends[0], "mine"));
}

static void other_paths_and_descriptors_are_untouched(void)
{
    char directory[] = "/tmp/hca-emu-test-XXXXXX";
    struct stat status;
    CHECK(mkdtemp(directory) && !chdir(directory) && !mkdir("infiniband", 0700));
    umask(0);
    int fd = open("infiniband/rdma_cm", O_WRONLY | O_CREAT, 0641);
    CHECK(write(fd, "mine", 4) == 4 && !fstat(fd, &status) && status.st_mode == (S_IFREG | 0641));
    CHECK(holds(open("infiniband/rdma_cm", O_RDONLY), "mine"));
    CHECK(!unlink("infiniband/rdma_cm") && !rmdir("infiniband") && !rmdir(directory));

    const char *volatile nothing = NULL;
    REFUSED(access(nothing, F_OK), EFAULT);
    REFUSED(fstat(-1, &status), EBADF);
    int lowest = dup(0);
    CHECK(!close(lowest) && (errno = EDOM, open(PORT "/lid", O_RDONLY)) == lowest && errno == EDOM);
    CHECK(dup(0) == lowest + 1);
}

static void the_hosts_address_is_listed_and_netlink_is_closed(void)
{
    struct ifaddrs *list, *last;
    CHECK(!setenv("HCA_EMU_HOST", "node1", true) && !getifaddrs(&list));
    for (last = list; last->ifa_next;)
        last = last->ifa_next;
    CHECK(((struct sockaddr_in *)last->ifa_addr)->sin_addr.s_addr == inet_addr("127.0.10.2"));
    CHECK(if_nametoindex(last->ifa_name) == if_nametoindex("lo"));
    freeifaddrs(list);
    REFUSED(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA) < 0, EPROTONOSUPPORT);
}

const struct test_case cases[] = {
    CASE(every_way_to_a_path_leads_there),
    CASE(listings_have_the_tree_beside_the_machines_own),
    CASE(an_open_attribute_is_current_whenever_it_is_read_from_its_start),
    CASE(a_device_file_is_one_through_dup_and_fork_and_not_after_close),
    CASE(other_paths_and_descriptors_are_untouched),
    CASE(the_hosts_address_is_listed_and_netlink_is_closed),
    { 0 },
};
