/* The Python face of the kernels. Arrays arrive as addresses; native_ops.py checks their shapes.
 * Every op takes a queue, then the fields of its job in the order of kernels.h. */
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

/* A job is a run of 8-byte fields: Python floats become doubles, and ints addresses or counts. */
_Static_assert(sizeof(void *) == 8, "the kernels need a 64-bit machine");

static Queue *read_job(PyObject *const *args, Py_ssize_t count, void *job, size_t size) {
    if (count != 1 + (Py_ssize_t)size / 8) {
        PyErr_SetString(PyExc_TypeError, "wrong number of arguments");
        return NULL;
    }
    for (Py_ssize_t i = 1; i < count; i++) {
        union { double real; long long whole; } field;
        if (PyFloat_CheckExact(args[i])) field.real = PyFloat_AsDouble(args[i]);
        else if ((field.whole = PyLong_AsLongLong(args[i])) == -1 && PyErr_Occurred()) return NULL;
        memcpy((char *)job + 8 * (i - 1), &field, 8);
    }
    return PyCapsule_GetPointer(args[0], NULL);
}

#define OP(name, Job)                                                                       \
    static PyObject *op_##name(PyObject *module, PyObject *const *args, Py_ssize_t count) { \
        Job job;                                                                            \
        Queue *queue = read_job(args, count, &job, sizeof job);                             \
        if (!queue) return NULL;                                                            \
        PyThreadState *state = PyEval_SaveThread();                                         \
        bool done = queue->level->name(queue->pool, &job);                                  \
        PyEval_RestoreThread(state);                                                        \
        return done ? Py_NewRef(Py_None) : PyErr_NoMemory();                                \
    }
#define ENTRY(name) {#name, (PyCFunction)(void (*)(void))op_##name, METH_FASTCALL, NULL}

OP(linear, Linear)
OP(norm, Norm)
OP(gated_silu, Rowwise)
OP(logsumexp, Rowwise)
OP(attention, Attention)
OP(sample, Sample)

static PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, NULL},
    {"open_queue", open_queue, METH_VARARGS, NULL},
    ENTRY(linear), ENTRY(norm), ENTRY(gated_silu), ENTRY(logsumexp), ENTRY(attention), ENTRY(sample),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
