/* The extension module's table of contents. src/kernelwise/_kwnative.pyi documents it. */
#define KERNELWISE_IMPORTS_NUMPY
#include "module.h"

#include "float_mode.h"

/* threadpoolctl recognises a library by an exported symbol. */
__attribute__((visibility("default"))) int kernelwise_threads_started(void) { return threads_started(); }

static PyObject *worker_count(PyObject *module, PyObject *unused) { return PyLong_FromLong(threads_started()); }

static PyObject *rest_workers(PyObject *module, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    threads_rest();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *cache_counts(PyObject *module, PyObject *unused) {
    return Py_BuildValue("LL", (long long)cache_hits, (long long)cache_misses);
}

static PyObject *swap_mode(PyObject *module, PyObject *number) {
    FloatMode mode = PyLong_AsUnsignedLongLong(number);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(swap_float_mode(mode));
}

static PyObject *swap_openmp(PyObject *module, PyObject *address) {
    void *parallel = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyLong_FromVoidPtr((void *)threads_swap_openmp((OpenMpParallel)parallel));
}

static PyMethodDef functions[] = {
    {"alignment", call_key_alignment, METH_O, NULL},
    {"cache_counts", cache_counts, METH_NOARGS, NULL},
    {"evaluate", formulas_registers, METH_VARARGS, NULL},
    {"invalidate", dispatcher_invalidate, METH_VARARGS, NULL},
    {"map_file", mapping_of_file, METH_VARARGS, NULL},
    {"overlap", call_key_overlap, METH_VARARGS, NULL},
    {"pooled_bytes", outputs_held, METH_NOARGS, NULL},
    {"rest_workers", rest_workers, METH_NOARGS, NULL},
    {"run_routine", routine_run, METH_VARARGS, NULL},
    {"set_keyed_type", call_key_set_keyed_type, METH_O, NULL},
    {"set_pool_capacity", outputs_set_capacity, METH_O, NULL},
    {"swap_float_mode", swap_mode, METH_O, NULL},
    {"swap_openmp", swap_openmp, METH_O, NULL},
    {"worker_count", worker_count, METH_NOARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kwnative", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kwnative(void) {
    import_array();
    if ((errno = threads_init())) return PyErr_SetFromErrno(PyExc_OSError);
    if (outputs_init() < 0 || call_key_init() < 0 || dispatcher_init() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &ProgramType) < 0 || PyModule_AddType(module, &EntryType) < 0 ||
                   PyModule_AddType(module, &DispatcherType) < 0 || PyModule_AddType(module, &CodeType) < 0 ||
                   PyModule_AddType(module, &ControlFlowType) < 0 || PyModule_AddType(module, &ReadsType) < 0 ||
                   PyModule_AddObjectRef(module, "overrides", overrides_variable) < 0 ||
                   PyModule_AddIntMacro(module, STANDARD_FLOAT_MODE) < 0 ||
                   PyModule_AddIntMacro(module, FLUSH_SUBNORMALS) < 0 ||
                   PyModule_AddIntMacro(module, MAX_ARRAYS) < 0 || PyModule_AddIntMacro(module, VARY_NOTHING) < 0 ||
                   PyModule_AddIntMacro(module, VARY_FLOATS) < 0 || PyModule_AddIntMacro(module, VARY_NUMBERS) < 0))
        Py_CLEAR(module);
    return module;
}
