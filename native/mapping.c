/* Maps a file as a read-only array of bytes. Python's mmap would keep a descriptor open for each file, and a
 * model has hundreds. */
#include "module.h"

#include <sys/mman.h>

#ifndef MAP_POPULATE
#define MAP_POPULATE 0
#endif

static void unmap(PyObject *capsule) {
    munmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

PyObject *mapping_of_file(PyObject *module, PyObject *args) {
    int descriptor, populate;
    npy_intp size;
    if (!PyArg_ParseTuple(args, "inp", &descriptor, &size, &populate)) return NULL;
    void *start;
    Py_BEGIN_ALLOW_THREADS
    start = mmap(NULL, size, PROT_READ, MAP_SHARED | (populate ? MAP_POPULATE : 0), descriptor, 0);
    Py_END_ALLOW_THREADS
    if (start == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *owner = PyCapsule_New(start, NULL, unmap);
    if (!owner) return munmap(start, size), NULL;
    PyCapsule_SetContext(owner, (void *)size);
    PyObject *array = PyArray_New(&PyArray_Type, 1, &size, NPY_UINT8, NULL, start, 0, NPY_ARRAY_CARRAY_RO, NULL);
    if (!array) return Py_DECREF(owner), NULL;
    if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}
