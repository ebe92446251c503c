/* The Python face of the kernels. Arrays arrive as addresses; ops.py checks their shapes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "kernels.h"

static PyObject *levels(PyObject *module, PyObject *unused) {
    Level found[MAX_LEVELS];
    int count = supported_levels(found);
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i].name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

/* jobs.h in words, a line each: "struct NAME BYTES FIELD:TYPE;...", "op NAME STRUCT", "format NAME" and
 * "activation NAME". The last three come in the order of their numbers. */
static PyObject *describe(PyObject *module, PyObject *unused) {
#define FIELD(type, name) " " #name ":" #type ";"
#define STRUCT(name) "struct " #name " %zu" name##_FIELDS(FIELD) "\n"
#define OP(op, Job) "op " #op " " #Job "\n"
#define FORMAT(name) "format " #name "\n"
#define ACTIVATION(name) "activation " #name "\n"
#define SIZE(name) , sizeof(name)
    return PyUnicode_FromFormat(STRUCTS(STRUCT) OPS(OP) FORMATS(FORMAT) ACTIVATIONS(ACTIVATION) STRUCTS(SIZE));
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
    Level found[MAX_LEVELS], *level = NULL;
    for (int i = supported_levels(found); i--;)
        if (!strcmp(found[i].name, name)) level = &found[i];
    if (!level || threads < 1) return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads", name, threads);
    Queue *queue = malloc(sizeof(Queue));
    if (!queue) return PyErr_NoMemory();
    *queue = (Queue){*level, pool_create(threads)};
    if (queue->pool) return PyCapsule_New(queue, NULL, close_queue);
    free(queue);
    return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
}

/* Takes a buffer of calls in order, without the GIL. */
static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Outcome outcome = DONE;
    Py_buffer calls;
    if (!PyArg_ParseTuple(args, "Oy*", &capsule, &calls)) return NULL;
    const Queue *queue = PyCapsule_GetPointer(capsule, NULL);
    Py_BEGIN_ALLOW_THREADS
    if (queue) outcome = run_calls(queue, calls.buf, calls.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&calls);
    if (outcome == BAD_CALL) return PyErr_Format(PyExc_ValueError, "an unknown op, or a job cut short");
    return outcome == NO_MEMORY ? PyErr_NoMemory() : queue ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, NULL},
    {"describe", describe, METH_NOARGS, NULL},
    {"open_queue", open_queue, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
