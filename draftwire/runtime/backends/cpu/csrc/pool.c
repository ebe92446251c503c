#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

/* How long an idle worker spins before it sleeps: long enough to bridge the Python between two ops of a pass, and
 * short enough to leave the core to the other service as soon as the pass is over. */
#define SPIN_NANOSECONDS 150000

typedef struct {
    Pool *pool;
    pthread_t handle;
    int index;
} Worker;

struct Pool {
    /* A thread reads the job only after it has claimed a task, and the job is not replaced while a
     * claimed task is unfinished. So a worker that wakes late delays nobody and never reads a stale job. */
    _Alignas(64) atomic_llong unclaimed;
    Task task;
    const void *job;
    int64_t count;
    _Alignas(64) atomic_llong unfinished;
    _Alignas(64) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads;
    Worker *workers;
    void *scratch;
    size_t scratch_bytes;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Pause for one turn of a busy wait. An occasional yield lets the thread that we wait for use this core. */
static void cpu_relax(unsigned turn) {
    if (turn % 256 == 255) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Claim and run tasks until none is unclaimed. */
static void run_tasks(Pool *pool, int thread) {
    long long left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        /* Consecutive tasks keep memory reads sequential. Claims shrink towards the end, to balance the threads. */
        long long claimed = 1 + left / (2 * pool->threads);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - claimed)) continue;
        for (long long i = 0; i < claimed; i++) pool->task(pool->job, pool->count - left + i, thread);
        atomic_fetch_sub(&pool->unfinished, claimed);
        left = atomic_load(&pool->unclaimed);
    }
}

static bool is_idle(Pool *pool) { return atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->closing); }

/* Spin until there is work, or sleep once SPIN_NANOSECONDS have passed. */
static void wait_for_work(Pool *pool) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned turn = 0; is_idle(pool); turn++) {
        cpu_relax(turn);
        if (turn % 64 || nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (is_idle(pool)) pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        return;
    }
}

static void *worker_main(void *arg) {
    Worker *worker = arg;
    while (!atomic_load(&worker->pool->closing)) {
        run_tasks(worker->pool, worker->index);
        wait_for_work(worker->pool);
    }
    return NULL;
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

Pool *pool_create(int threads) {
    Pool *pool = aligned_alloc(64, sizeof(Pool));
    Worker *workers = calloc(threads, sizeof(Worker));
    if (!pool || !workers) {
        free(pool);
        free(workers);
        return NULL;
    }
    *pool = (Pool){.threads = threads, .workers = workers};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int i = 1; i < threads; i++) {
        workers[i] = (Worker){.pool = pool, .index = i};
        if (pthread_create(&workers[i].handle, NULL, worker_main, &workers[i])) {
            workers[i].pool = NULL;
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->closing, true);
    wake_all(pool);
    for (int i = 1; i < pool->threads && pool->workers[i].pool; i++) pthread_join(pool->workers[i].handle, NULL);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool->workers);
    free(pool->scratch);
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }

void pool_run(Pool *pool, Task task, const void *job, int64_t count) {
    if (count <= 1 || pool->threads == 1) {
        for (int64_t i = 0; i < count; i++) task(job, i, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers)) wake_all(pool);
    run_tasks(pool, 0);
    for (unsigned turn = 0; atomic_load(&pool->unfinished); turn++) cpu_relax(turn);
}

void *pool_scratch(Pool *pool, size_t bytes) {
    if (bytes >= pool->scratch_bytes) {
        size_t size = (bytes + bytes / 2 + 64) / 64 * 64;
        free(pool->scratch);
        pool->scratch = aligned_alloc(64, size);
        pool->scratch_bytes = pool->scratch ? size : 0;
    }
    return pool->scratch;
}
