/* Names and rates. A program that loaded us with dlopen sees no other library, so these are needed too. */
#include "shim.h"

/* Programs print and match on these, so they are libibverbs' own wording. */
static const char *name_in(const char *const *names, size_t count, unsigned value)
{
    return value < count && names[value] ? names[value] : "unknown";
}

const char *ibv_node_type_str(enum ibv_node_type type)
{
    static const char *const names[] = {
        NULL,
        "InfiniBand channel adapter",
        "InfiniBand switch",
        "InfiniBand router",
        "iWARP NIC",
        "usNIC",
        "usNIC UDP",
        "unspecified",
    };
    return name_in(names, COUNT_OF(names), type);
}

const char *ibv_port_state_str(enum ibv_port_state state)
{
    static const char *const names[] = { "no state change (NOP)", "down", "init", "armed", "active", "active defer" };
    return name_in(names, COUNT_OF(names), state);
}

const char *ibv_event_type_str(enum ibv_event_type type)
{
    static const char *const names[] = {
        "CQ error",
        "local work queue catastrophic error",
        "invalid request local work queue error",
        "local access violation work queue error",
        "communication established",
        "send queue drained",
        "path migrated",
        "path migration request error",
        "local catastrophic error",
        "port active",
        "port error",
        "LID change",
        "P_Key change",
        "SM change",
        "SRQ catastrophic error",
        "SRQ limit reached",
        "last WQE reached",
        "client reregistration",
        "GID table change",
        "WQ fatal",
        "Device link speed change",
    };
    return name_in(names, COUNT_OF(names), type);
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {
        "success",
        "local length error",
        "local QP operation error",
        "local EE context operation error",
        "local protection error",
        "Work Request Flushed Error",
        "memory management operation error",
        "bad response error",
        "local access error",
        "remote invalid request error",
        "remote access error",
        "remote operation error",
        "transport retry counter exceeded",
        "RNR retry counter exceeded",
        "local RDD violation error",
        "remote invalid RD request",
        "aborted error",
        "invalid EE context number",
        "invalid EE context state",
        "fatal error",
        "response timeout error",
        "general error",
        "TM error",
        "TM software rendezvous",
    };
    return name_in(names, COUNT_OF(names), status);
}

/* By enum ibv_rate. */
enum rate_unit { MULTIPLE_OF_SDR, MBPS };
#define NONE (-1)
static const int rates[][2] = {
    { NONE, NONE },  { NONE, NONE },   { 1, 2500 },      { 4, 10000 },     { 12, 30000 },
    { 2, 5000 },     { 8, 20000 },     { 16, 40000 },    { 24, 60000 },    { 32, 80000 },
    { 48, 120000 },  { NONE, 14062 },  { NONE, 56250 },  { NONE, 112500 }, { NONE, 168750 },
    { NONE, 25781 }, { NONE, 103125 }, { NONE, 206250 }, { NONE, 309375 }, { 11, 28125 },
    { 20, 53125 },   { 160, 425000 },  { 240, 637500 },  { 320, 850000 },  { 480, 1275000 },
};

static int rate_in(enum rate_unit unit, unsigned rate)
{
    return rate < COUNT_OF(rates) ? rates[rate][unit] : NONE;
}

static enum ibv_rate rate_of(enum rate_unit unit, int value)
{
    for (unsigned rate = 0; rate < COUNT_OF(rates); rate++)
        if (rates[rate][unit] == value)
            return rate;
    return IBV_RATE_MAX;
}

int ibv_rate_to_mult(enum ibv_rate rate)
{
    return rate_in(MULTIPLE_OF_SDR, rate);
}

int ibv_rate_to_mbps(enum ibv_rate rate)
{
    return rate_in(MBPS, rate);
}

enum ibv_rate mult_to_ibv_rate(int multiple)
{
    return rate_of(MULTIPLE_OF_SDR, multiple);
}

enum ibv_rate mbps_to_ibv_rate(int mbps)
{
    return rate_of(MBPS, mbps);
}
