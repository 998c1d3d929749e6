/* A thread's floating-point mode: how it rounds, whether it flushes subnormals, and what it traps.
 * The registers are used directly, because fegetenv and fesetenv take longer than a small launch. */
#ifndef KERNELWISE_FLOAT_MODE_H
#define KERNELWISE_FLOAT_MODE_H

#include <stdint.h>

typedef uint64_t FloatMode;

#if defined(__x86_64__)

/* MXCSR is in the low half. The x87 control word, which long double obeys, is in the high half. */
#define STANDARD_FLOAT_MODE ((FloatMode)0x037F << 32 | 0x1F80)
#define FLUSH_SUBNORMALS 0x8040 /* in results, and in operands */
#define EXCEPTION_FLAGS 0x3Fu

static inline FloatMode float_mode(void) {
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return (FloatMode)x87 << 32 | (__builtin_ia32_stmxcsr() & ~EXCEPTION_FLAGS);
}

static inline void set_float_mode(FloatMode mode) {
    uint16_t x87 = (uint16_t)(mode >> 32);
    /* An x87 exception that is pending would trap as soon as the new mode unmasked it. */
    if (x87 != float_mode() >> 32) __asm__ volatile("fnclex; fldcw %0" : : "m"(x87));
    __builtin_ia32_ldmxcsr((uint32_t)mode);
}

#elif defined(__aarch64__)

#define STANDARD_FLOAT_MODE 0
#define FLUSH_SUBNORMALS (1 << 24)

static inline FloatMode float_mode(void) {
    FloatMode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void set_float_mode(FloatMode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

#else

/* Standard C can only set the rounding. */
#include <fenv.h>

#define STANDARD_FLOAT_MODE FE_TONEAREST
#define FLUSH_SUBNORMALS 0

static inline FloatMode float_mode(void) { return (FloatMode)fegetround(); }
static inline void set_float_mode(FloatMode mode) { fesetround((int)mode); }

#endif

/* Sets the thread's mode, and returns the previous one. */
static inline FloatMode swap_float_mode(FloatMode mode) {
    FloatMode before = float_mode();
    if (mode != before) set_float_mode(mode);
    return before;
}

#endif
