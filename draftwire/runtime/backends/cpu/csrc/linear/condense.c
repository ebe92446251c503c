/* Packs a group of bf16 weights into the DENSE format of kernels.h. */
#include "../kernels.h"

#define NO_CODE 16

/* Code 0 is a zero; the others go to the commonest high bytes of a sample. */
static void choose_table(const Condense *job, uint8_t table[16], uint8_t codes[256]) {
    int64_t counts[256] = {0}, size = GROUP * job->depth;
    for (int64_t i = 0; i < size; i += size > 65536 ? 3 : 1) counts[job->source[i] >> 8]++;
    memset(codes, NO_CODE, 256);
    table[0] = codes[0] = 0;
    for (int code = 1; code < 16; code++) {
        int best = -1;
        for (int high = 0; high < 256; high++)
            if (codes[high] == NO_CODE && (best < 0 || counts[high] > counts[best])) best = high;
        table[code] = best;
        codes[best] = code;
    }
}

bool condense(const Queue *queue, const Condense *job) {
    const int64_t depth = job->depth, panel_bytes = depth / DENSE_INPUTS * DENSE_BLOCK;
    DenseHeader header = {0};
    uint8_t codes[256], *panels = (uint8_t *)job->group + sizeof header;
    Stray *strays = (Stray *)(panels + GROUP / PANEL * panel_bytes);
    choose_table(job, header.table, codes);
    for (int output = 0; output < GROUP; output++) {
        uint8_t *block = panels + output / PANEL * panel_bytes + output % PANEL / 4 * 16 + output % 4 * 2;
        for (int64_t first = 0; first < depth; first += DENSE_INPUTS, block += DENSE_BLOCK) {
            uint8_t both[4] = {0};
            for (int i = 0; i < DENSE_INPUTS; i++) {
                uint16_t bits = job->source[output * depth + first + i];
                int code = codes[bits >> 8];
                if (code == NO_CODE) {
                    if (header.stray_count < DENSE_STRAYS(depth)) strays[header.stray_count] = (Stray){first + i, output, bits};
                    header.stray_count++;
                    code = bits = 0;
                }
                both[i % 4] |= code << i / 4 * 4;
                block[64 + i / 4 * 64 + i % 4 / 2 * 8 + i % 2] = bits;
            }
            for (int i = 0; i < 4; i++) block[i / 2 * 8 + i % 2] = both[i];
        }
    }
    memcpy(job->group, &header, sizeof header);
    return true;
}
