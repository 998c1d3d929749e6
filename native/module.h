/* What the parts of the extension module share. Everything here needs the GIL. */
#ifndef KERNELWISE_MODULE_H
#define KERNELWISE_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL kernelwise_numpy_api
#ifndef KERNELWISE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>

#include "threads.h"

/* outputs.c: the output pool */
int outputs_init(void);
PyObject *outputs_allocate(PyArray_Descr *dtype, int rank, const npy_intp *shape_and_strides, bool temporary);
PyObject *outputs_set_capacity(PyObject *module, PyObject *bytes);
PyObject *outputs_held(PyObject *module, PyObject *unused);

/* code.c: the code loader */
extern PyTypeObject CodeType;

/* mapping.c: files as arrays */
PyObject *mapping_of_file(PyObject *module, PyObject *args);

/* formulas.c: the formula evaluator */
typedef struct {
    int64_t opcode, a, b;
} Instruction;

bool formulas_are_valid(const Instruction *code, Py_ssize_t length, Py_ssize_t operand_count);
/* False if a guard fails or a number overflows. */
bool formulas_evaluate(const Instruction *code, Py_ssize_t length, PyObject *const *operands, int64_t *registers);
PyObject *formulas_registers(PyObject *module, PyObject *args);

/* program.c: the plan runner */
extern PyTypeObject ProgramType;
/* It gives NotImplemented, and runs nothing, if the operands fail its guards. */
PyObject *program_run(PyObject *program, PyObject *const *operands, Py_ssize_t count);

/* Tracks whether the calling thread has released the GIL, and when it must next check for signals. */
typedef struct {
    PyThreadState *released;
    int64_t next_signal_check;
    bool shared; /* worker threads may be running part of the current launch */
} Interpreter;

void enter_python(Interpreter *interpreter);
void leave_python(Interpreter *interpreter);
/* An `Interrupt`'s function, for an interpreter that has been left. */
int signal_raised(void *interpreter);

/* reads.c: the guards on what a jit function has read */
typedef struct Read Read;

typedef struct {
    PyObject_HEAD
    PyObject *description; /* it owns all that the reads borrow */
    Read *reads;
    Py_ssize_t count, word_count;
} Reads;

extern PyTypeObject ReadsType;
/* If all checks pass, `values` gets a new reference for each read. `frame` is a dict of cells, or NULL. */
bool reads_take(const Reads *reads, PyObject *frame, PyObject **values, int64_t *words);
/* 1 if all checks pass, 0 if not, or -1 with an exception. */
int reads_hold(const Reads *reads);

/* routine.c: the runner of compiled statements */
PyObject *routine_run(PyObject *module, PyObject *args);

/* control_flow.c: the control flow runner */
extern PyTypeObject ControlFlowType;

/* call_key.c: everything that a cached plan may assume about a call, as words and objects to compare */
#define MAX_KEY_WORDS 1024
#define MAX_KEY_SIZES 4096 /* a decoder takes up to four arrays of rank 4 for each layer */
#define MAX_KEY_OBJECTS 64

enum { VARY_NOTHING, VARY_FLOATS, VARY_NUMBERS };

typedef struct {
    Py_ssize_t operand_positions; /* leading positional arguments that are operands; -1 for all */
    PyObject *operand_names;      /* a tuple of the keywords that are operands */
    Py_ssize_t out_position;      /* -1 if out= is only a keyword */
    int run_time;                 /* which operands other than arrays may vary within one plan */
} Roles;

typedef struct {
    Py_ssize_t word_count, size_count, object_count;
    uint64_t kind_hash, hash; /* without the sizes, and with them */
    uint64_t words[MAX_KEY_WORDS];
    uint64_t sizes[MAX_KEY_SIZES];      /* extents, strides, and the ints that a jit function takes */
    PyObject *objects[MAX_KEY_OBJECTS]; /* owned */
} CallKey;

typedef enum {
    KEY_BUILT,
    KEY_UNCACHEABLE, /* an unhashable option, or too much to describe */
    KEY_FOREIGN,     /* an operand that Python must convert first */
    KEY_FAILED,      /* an exception is set */
} KeyOutcome;

int call_key_init(void);
/* If `overrides` is NULL, the key's words are the same in every process, and only its objects tell objects apart. */
KeyOutcome call_key_build(CallKey *key, const Roles *roles, PyObject *const *args, Py_ssize_t positional,
                          PyObject *keywords, PyObject *overrides);
void call_key_release(CallKey *key);
PyObject *call_key_overlap(PyObject *module, PyObject *args);
PyObject *call_key_alignment(PyObject *module, PyObject *array);
PyObject *call_key_set_keyed_type(PyObject *module, PyObject *type);
/* Finds the range [low, high) of addresses that an array's elements lie in. */
void array_span(PyArrayObject *array, char **low, char **high);
uint64_t array_alignment(PyArrayObject *array);
/* Reads an extent or a stride of an array on any device. False if it is no array or has no such axis. */
bool array_size(PyObject *array, bool stride, int64_t axis, int64_t *result);

/* dispatcher.c: the call cache */
extern PyTypeObject DispatcherType, EntryType;
extern PyObject *overrides_variable;
extern int64_t cache_hits, cache_misses;
/* The two counters of a tally, which is a pair of their array and the amount to add. */
int64_t *tally_parse(PyObject *tally, PyObject **amount);
int dispatcher_init(void);
PyObject *dispatcher_invalidate(PyObject *module, PyObject *args);

#endif
