/* usage: run_calls LEVEL FILE BYTES. Runs the calls in FILE's first BYTES, with the file mapped where they point. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels.h"

int main(int count, char **arguments) {
    int file = open(arguments[2], O_RDWR);
    char *image = mmap((void *)(1L << 36), lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    Level levels[MAX_LEVELS];
    for (int i = supported_levels(levels); i--;)
        if (!strcmp(levels[i].name, arguments[1])) return run_calls(&(Runner){levels[i], pool_create(2)}, image, atol(arguments[3]));
    return 9;
}
