/* The Python module. Arrays arrive as addresses, whose shapes the Python side has checked. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "kernels.h"

/* Return the names of the SIMD levels that this CPU supports, best first. */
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

/* Describe jobs.h as text, a line each: "struct NAME BYTES FIELD:TYPE;...", "op NAME STRUCT", "format NAME" and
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

static void close_runner(PyObject *capsule) {
    Runner *runner = PyCapsule_GetPointer(capsule, NULL);
    pool_destroy(runner->pool);
    free(runner);
}

/* Take a SIMD level's name and a thread count, and return a capsule that owns a Runner with its thread pool. */
static PyObject *open_runner(PyObject *module, PyObject *args) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "si", &name, &threads)) return NULL;
    Level found[MAX_LEVELS], *level = NULL;
    for (int i = supported_levels(found); i--;)
        if (!strcmp(found[i].name, name)) level = &found[i];
    if (!level || threads < 1) return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads", name, threads);
    Runner *runner = malloc(sizeof(Runner));
    if (!runner) return PyErr_NoMemory();
    *runner = (Runner){*level, pool_create(threads)};
    if (runner->pool) return PyCapsule_New(runner, NULL, close_runner);
    free(runner);
    return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
}

/* Run a buffer of calls in order, without the GIL. */
static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Status status = DONE;
    Py_buffer calls;
    if (!PyArg_ParseTuple(args, "Oy*", &capsule, &calls)) return NULL;
    const Runner *runner = PyCapsule_GetPointer(capsule, NULL);
    Py_BEGIN_ALLOW_THREADS
    if (runner) status = run_calls(runner, calls.buf, calls.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&calls);
    if (status == BAD_CALL) return PyErr_Format(PyExc_ValueError, "an unknown op, or a job cut short");
    return status == NO_MEMORY ? PyErr_NoMemory() : runner ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, NULL},
    {"describe", describe, METH_NOARGS, NULL},
    {"open_runner", open_runner, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
