/* The link's checksum, for captures: x^16 + x^12 + x^3 + x + 1, least significant bit first. */
#include <hca/trace.h>

#define REFLECTED_POLYNOMIAL 0xd008
#define STEP(crc) ((crc) >> 1 ^ ((crc) & 1) * REFLECTED_POLYNOMIAL)
#define NIBBLE(n) STEP(STEP(STEP(STEP((n)))))
#define FOUR(n) NIBBLE(n), NIBBLE(n + 1), NIBBLE(n + 2), NIBBLE(n + 3)

uint16_t hca_vcrc(const uint8_t *bytes, uint32_t length)
{
    static const uint16_t by_nibble[16] = { FOUR(0), FOUR(4), FOUR(8), FOUR(12) };
    unsigned crc = 0xffff;
    for (uint32_t i = 0; i < length; i++) {
        crc ^= bytes[i];
        crc = crc >> 4 ^ by_nibble[crc & 0xf];
        crc = crc >> 4 ^ by_nibble[crc & 0xf];
    }
    return (uint16_t)~crc;
}
