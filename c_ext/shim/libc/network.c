/* The other two ways in which programs look for devices: netlink, and the machine's addresses. */
#include "libc.h"

#include <ifaddrs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

/* It is a finding if a run lists its devices, opens none and uses IP. Creating a file says so without a round trip. */
static void note_ip_use(void)
{
    static atomic_flag is_noted = ATOMIC_FLAG_INIT;
    char path[sizeof(struct sockaddr_un) + sizeof ".ip"];
    const char *run = getenv("HCA_EMU_SOCKET");
    if (strlen(run) >= sizeof(struct sockaddr_un) || atomic_flag_test_and_set(&is_noted))
        return;
    PRESERVE_ERRNO;
    strcpy(stpcpy(path, run), ".ip");
    syscall(SYS_mknodat, AT_FDCWD, path, S_IFREG | 0600, 0);
}

/* Netlink would tell of the real devices. Without it, libraries turn to sysfs. */
int socket(int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA && under_supervisor())
        return fail_posix(EPROTONOSUPPORT);
    if ((domain == AF_INET || domain == AF_INET6) && under_supervisor())
        note_ip_use();
    return NEXT(socket)(domain, type, protocol);
}

/* A port's address is an alias of lo, so that the kernel answers for its name. Libraries skip IFF_LOOPBACK. */
struct port_address {
    struct ifaddrs entry;
    struct sockaddr_in address, netmask;
    char name[IFNAMSIZ];
};

static bool is_port_address(const struct ifaddrs *entry)
{
    return entry->ifa_name == ((const struct port_address *)entry)->name;
}

static struct ifaddrs *port_address(unsigned index)
{
    struct address_reply reply;
    uint32_t address = ASK(port_address, &reply, .host = own_host(), .index = index) ? 0 : reply.address;
    struct port_address *port = address ? calloc(1, sizeof *port) : NULL;
    if (!port)
        return NULL;
    snprintf(port->name, sizeof port->name, "lo:ib%u", index);
    port->address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr = { htonl(address) } };
    port->netmask = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr = { htonl(IN_CLASSB_NET) } };
    port->entry = (struct ifaddrs){ .ifa_name = port->name,
                                    .ifa_flags = IFF_UP | IFF_RUNNING,
                                    .ifa_addr = (struct sockaddr *)&port->address,
                                    .ifa_netmask = (struct sockaddr *)&port->netmask };
    return &port->entry;
}

int getifaddrs(struct ifaddrs **list)
{
    if (NEXT(getifaddrs)(list))
        return -1;
    while (*list)
        list = &(*list)->ifa_next;
    for (unsigned index = 0; under_supervisor() && (*list = port_address(index)); index++)
        list = &(*list)->ifa_next;
    return 0;
}

void freeifaddrs(struct ifaddrs *list)
{
    for (struct ifaddrs **link = &list, *entry; (entry = *link);) {
        if (is_port_address(entry)) {
            *link = entry->ifa_next;
            free(entry);
        } else {
            link = &entry->ifa_next;
        }
    }
    NEXT(freeifaddrs)(list);
}
