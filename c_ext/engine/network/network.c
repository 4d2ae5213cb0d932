/* The 40 bytes in front of a datagram: a GRH, an IPv6 header, or 20 undefined bytes and an IPv4 header. */
#include "network.h"
#include <hca/trace.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

#define GRH_VERSION 6u
#define GRH_NEXT_HEADER 0x1b
#define IPV4_IN_GID 12

struct grh {
    uint32_t version_class_flow;
    uint16_t payload_length;
    uint8_t next_header;
    uint8_t hop_limit;
    uint8_t sgid[16];
    uint8_t dgid[16];
};

void packet_sgid(const struct hca_actor *actor, const struct packet *packet, uint8_t *sgid)
{
    const struct hca_port_info *info = &packet->source->info;
    uint64_t own[] = { htobe64(info->settings.gid_prefix), htobe64(info->guid) };
    memcpy(sgid, packet->av->network ? ethernet_sgid(actor, packet) : (const uint8_t *)own, sizeof(own));
}

static uint16_t header_checksum(const struct iphdr *header)
{
    uint16_t words[sizeof(*header) / 2];
    uint32_t sum = 0;
    memcpy(words, header, sizeof(words));
    for (size_t i = 0; i < sizeof(words) / 2; i++)
        sum += words[i];
    sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)~(sum + (sum >> 16));
}

static void write_ipv4(uint8_t *out, const struct hca_av *av, const uint8_t *sgid, uint32_t payload)
{
    struct iphdr header = { .version = IPVERSION,
                            .ihl = sizeof(header) / 4,
                            .tos = av->traffic_class,
                            .tot_len = htobe16((uint16_t)(sizeof(header) + payload)),
                            .frag_off = htobe16(IP_DF),
                            .ttl = av->hop_limit,
                            .protocol = IPPROTO_UDP };
    memcpy(&header.saddr, sgid + IPV4_IN_GID, sizeof(header.saddr));
    memcpy(&header.daddr, av->dgid + IPV4_IN_GID, sizeof(header.daddr));
    header.check = header_checksum(&header);
    memset(out, 0, HCA_GRH_SIZE - sizeof(header));
    memcpy(out + HCA_GRH_SIZE - sizeof(header), &header, sizeof(header));
}

void hca_network_header(uint8_t *out, const struct hca_av *av, const uint8_t *sgid, uint32_t transport_bytes)
{
    bool has_udp = av->network >= HCA_NETWORK_IPV4;
    uint32_t payload = transport_bytes + (has_udp ? (uint32_t)sizeof(struct udphdr) : 0);
    if (av->network == HCA_NETWORK_IPV4) {
        write_ipv4(out, av, sgid, payload);
        return;
    }
    struct grh grh = {
        .version_class_flow =
            htobe32(GRH_VERSION << 28 | (uint32_t)av->traffic_class << 20 | (av->flow_label & 0xfffff)),
        .payload_length = htobe16((uint16_t)payload),
        .next_header = has_udp ? IPPROTO_UDP : GRH_NEXT_HEADER,
        .hop_limit = av->hop_limit,
    };
    memcpy(grh.sgid, sgid, sizeof(grh.sgid));
    memcpy(grh.dgid, av->dgid, sizeof(grh.dgid));
    memcpy(out, &grh, HCA_GRH_SIZE);
}
