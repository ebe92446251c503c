/* Packs a group of bf16 weights into the BF16_COMPRESSED format that kernels.h describes. */
#include "../kernels.h"

#define NO_CODE 16

/* Choose the table of high bytes, and its inverse `codes`. Code 0 is zero; the others go to the commonest bytes. */
static void choose_table(const CompressBf16 *job, uint8_t table[16], uint8_t codes[256]) {
    int64_t counts[256] = {0}, size = GROUP * job->padded_k;
    for (int64_t i = 0; i < size; i += size > 65536 ? 3 : 1) counts[job->source[i] >> 8]++; /* count a sample */
    memset(codes, NO_CODE, 256);
    table[0] = codes[0] = 0;
    for (int code = 1; code < 16; code++) { /* give each code to the commonest high byte that has none */
        int best = -1;
        for (int high = 0; high < 256; high++)
            if (codes[high] == NO_CODE && (best < 0 || counts[high] > counts[best])) best = high;
        table[code] = best;
        codes[best] = code;
    }
}

/* Compress source[GROUP, padded_k]: split each weight into its low byte and a 4-bit code, or list it as an
 * outlier. */
bool compress_bf16(const Runner *runner, const CompressBf16 *job) {
    const int64_t padded_k = job->padded_k;
    const int64_t panel_bytes = padded_k / COMPRESSED_INPUTS * COMPRESSED_BYTES;
    CompressedHeader header = {0};
    uint8_t codes[256], *panels = (uint8_t *)job->group + sizeof header;
    Outlier *outliers = (Outlier *)(panels + GROUP / PANEL * panel_bytes);
    choose_table(job, header.table, codes);
    for (int output = 0; output < GROUP; output++) {
        uint8_t *block = panels + output / PANEL * panel_bytes + output % PANEL / 4 * 16 + output % 4 * 2;
        /* Each 8 inputs. */
        for (int64_t first = 0; first < padded_k; first += COMPRESSED_INPUTS, block += COMPRESSED_BYTES) {
            uint8_t nibbles[4] = {0};
            for (int i = 0; i < COMPRESSED_INPUTS; i++) {
                uint16_t bits = job->source[output * padded_k + first + i];
                int code = codes[bits >> 8];
                if (code == NO_CODE) {
                    if (header.outlier_count < MAX_OUTLIERS(padded_k))
                        outliers[header.outlier_count] = (Outlier){first + i, output, bits};
                    header.outlier_count++;
                    code = bits = 0;
                }
                nibbles[i % 4] |= code << i / 4 * 4;
                block[64 + i / 4 * 64 + i % 4 / 2 * 8 + i % 2] = bits;
            }
            for (int i = 0; i < 4; i++) block[i / 2 * 8 + i % 2] = nibbles[i];
        }
    }
    memcpy(job->group, &header, sizeof header);
    return true;
}
