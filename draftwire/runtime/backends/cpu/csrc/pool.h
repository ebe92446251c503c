/* A fork-join thread pool. One thread at a time may call into a pool; it works as thread 0. */
#ifndef DRAFTWIRE_POOL_H
#define DRAFTWIRE_POOL_H

#include <stddef.h>
#include <stdint.h>

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int64_t index, int thread);

Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
int pool_threads(const Pool *pool);

/* Run task(job, i, thread) for every i below count, and return when all have ended. */
void pool_run(Pool *pool, Task task, const void *job, int64_t count);

/* Return scratch memory that is aligned to a cache line and valid until the next call, or NULL. */
void *pool_scratch(Pool *pool, size_t bytes);

#endif
