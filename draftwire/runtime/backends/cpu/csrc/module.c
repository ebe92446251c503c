/* The Python face of the kernels. Arrays arrive as addresses; native_ops.py checks their shapes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    const Level *level;
    Pool *pool;
} Queue;

/* Fills `found` with the levels that this CPU runs, best first. */
static int supported(const Level *found[3]) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512bw")) found[count++] = &level_avx512;
        found[count++] = &level_avx2;
    }
#endif
    found[count++] = &level_portable;
    return count;
}

static PyObject *levels(PyObject *module, PyObject *unused) {
    const Level *found[3];
    int count = supported(found);
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i]->name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static void close_queue(PyObject *capsule) {
    Queue *queue = PyCapsule_GetPointer(capsule, NULL);
    pool_destroy(queue->pool);
    free(queue);
}

static PyObject *open_queue(PyObject *module, PyObject *args) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "si", &name, &threads)) return NULL;
    const Level *found[3], *level = NULL;
    for (int i = supported(found); i--;)
        if (!strcmp(found[i]->name, name)) level = found[i];
    if (!level || threads < 1) return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads", name, threads);
    Queue *queue = malloc(sizeof(Queue));
    if (!queue) return PyErr_NoMemory();
    *queue = (Queue){level, pool_create(threads)};
    if (queue->pool) return PyCapsule_New(queue, NULL, close_queue);
    free(queue);
    return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
}

/* One op and its job, whose fields are all eight bytes wide. tape.py has the same numbers. */
typedef struct {
    int64_t op;
    union {
        Linear linear;
        Norm norm;
        Rowwise rowwise;
        Attention attention;
        Sample sample;
        Condense condense;
    };
} Step;

_Static_assert(sizeof(void *) == 8 && sizeof(Step) == 16 * 8, "a step is 16 words of 64 bits");

static bool take(const Queue *queue, const Step *step) {
    switch (step->op) {
    case 0: return queue->level->linear(queue->pool, &step->linear);
    case 1: return queue->level->norm(queue->pool, &step->norm);
    case 2: return queue->level->gated_silu(queue->pool, &step->rowwise);
    case 3: return queue->level->logsumexp(queue->pool, &step->rowwise);
    case 4: return queue->level->attention(queue->pool, &step->attention);
    case 5: return queue->level->sample(queue->pool, &step->sample);
    default: condense(&step->condense); return true;
    }
}

/* Takes a buffer of steps in order, without the GIL. */
static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer steps;
    if (!PyArg_ParseTuple(args, "Oy*", &capsule, &steps)) return NULL;
    const Queue *queue = PyCapsule_GetPointer(capsule, NULL);
    bool done = queue;
    PyThreadState *state = PyEval_SaveThread();
    for (size_t at = 0; done && at + sizeof(Step) <= (size_t)steps.len; at += sizeof(Step)) {
        Step step;
        memcpy(&step, (const char *)steps.buf + at, sizeof step);
        done = take(queue, &step);
    }
    PyEval_RestoreThread(state);
    PyBuffer_Release(&steps);
    return done ? Py_NewRef(Py_None) : queue ? PyErr_NoMemory() : NULL;
}

static PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, NULL},
    {"open_queue", open_queue, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
