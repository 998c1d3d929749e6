/* The code loader: maps a flat, position-independent image of machine code. */
#include "module.h"

#include <stddef.h>
#include <sys/mman.h>

typedef struct {
    PyObject_HEAD
    char *start;
    Py_ssize_t size;
    PyObject *weak_references;
} Code;

static PyObject *code_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"", NULL};
    Py_buffer image;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "y*:Code", names, &image)) return NULL;
    Code *self = NULL;
    if (!image.len) {
        PyErr_SetString(PyExc_ValueError, "an image of machine code cannot be empty");
        goto done;
    }
    if (!(self = (Code *)type->tp_alloc(type, 0))) goto done;
    char *start = mmap(NULL, image.len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) {
        self->start = memcpy(start, image.buf, image.len);
        self->size = image.len;
        __builtin___clear_cache(start, start + image.len);
        if (mprotect(start, image.len, PROT_READ | PROT_EXEC) == 0) goto done;
    }
    PyErr_Format(errno == ENOMEM ? PyExc_MemoryError : PyExc_OSError, "cannot map a kernel as executable memory: %s",
                 strerror(errno));
    Py_CLEAR(self);
done:
    PyBuffer_Release(&image);
    return (PyObject *)self;
}

static void code_free(Code *self) {
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    if (self->start) munmap(self->start, self->size);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *code_address(Code *self, void *unused) { return PyLong_FromVoidPtr(self->start); }

static PyObject *code_image(Code *self, void *unused) { return PyBytes_FromStringAndSize(self->start, self->size); }

static PyGetSetDef properties[] = {{"address", (getter)code_address}, {"image", (getter)code_image}, {NULL}};

PyTypeObject CodeType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "kernelwise._kwnative.Code",
    .tp_basicsize = sizeof(Code),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = code_new,
    .tp_dealloc = (destructor)code_free,
    .tp_getset = properties,
    .tp_weaklistoffset = offsetof(Code, weak_references),
};
