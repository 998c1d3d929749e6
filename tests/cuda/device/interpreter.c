/* Executes one block of a PTX kernel, as ptx.py has decoded it. Each thread runs alone until it must
 * wait for others, in an order that the caller chooses. It stops at what a GPU would fault on, and at
 * what one might get wrong only now and then: races in shared memory, and reads of unwritten memory. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ptx.py reads these two lists. */
enum Op { MOV, ADD, SUB, MUL, MULHI, MULWIDE, MAD, MADWIDE, DIV, REM, NEG, ABS, MIN, MAX, AND, OR, XOR,
          NOT, SHL, SHR, SHF, BFE, BFI, PRMT, SELP, SETP, CVT, FMA, SQRT, RCP, COPYSIGN, PACK, UNPACK,
          LD, ST, BRA, BAR, SHFL, RET };
enum Mode { NONE, EQ, NE, LT, LE, GT, GE, EQU, NEU, LTU, LEU, GTU, GEU, NUM, NAN_, RNI, RZI, RMI, RPI,
            PARAM, GLOBAL, SHARED, L, R };
enum { TID, CTAID }; /* the first registers */
enum { RUNNING, AT_BARRIER, AT_SHUFFLE, DONE };

typedef struct { int64_t kind, bits; } Type; /* kind: 'u', 's' or 'f' */
typedef struct {
    int64_t op, mode, guard, unless, count, offset;
    Type type, from;
    int64_t operands[5]; /* registers, or for n < 0 the constant ~n */
} Instruction;

typedef struct {
    const Instruction *code;
    const uint64_t *constants;
    const char *parameters;
    const uint64_t *allocations; /* sorted pairs of a start and an end */
    int64_t *trace;              /* if set, it gets (thread, instruction, address, size) */
    int64_t registers, parameter_bytes, shared_bytes, allocation_count, threads, find_races;
    int64_t trace_room, traced, executed;
    char fault[200];
} Launch;

typedef struct { int writer, reader, written_in, read_in; } Shadow; /* reader -1: several */
typedef struct { uint64_t *registers; int64_t pc; int state; } Thread;
typedef struct { Launch *launch; char *shared; Shadow *shadow; int phase; int64_t last_hit; } Block;

#define FAULT(...) (snprintf(launch->fault, sizeof launch->fault, __VA_ARGS__), 0)

static inline uint64_t extended(uint64_t value, Type type) {
    int unused = 64 - type.bits;
    return type.kind == 's' ? (uint64_t)((int64_t)(value << unused) >> unused) : value << unused >> unused;
}

typedef union { uint64_t bits; double f64; float f32; _Float16 f16; } Cell;

static inline double real(uint64_t bits, Type type) {
    Cell cell = {bits};
    return type.bits == 64 ? cell.f64 : type.bits == 32 ? cell.f32 : cell.f16;
}

/* A double has the digits for one operation on narrower floats to be rounded as if once. */
static inline uint64_t rounded(double value, Type type) {
    Cell cell = {0};
    if (type.bits == 64) cell.f64 = value;
    else if (type.bits == 32) cell.f32 = (float)value;
    else cell.f16 = (_Float16)value;
    return cell.bits;
}

static int compare(int mode, int less, int equal, int unordered) {
    if (mode == NUM || mode == NAN_) return unordered == (mode == NAN_);
    if (unordered) return mode >= EQU;
    switch (mode >= EQU ? mode - EQU + EQ : mode) {
    case EQ: return equal;
    case NE: return !equal;
    case LT: return less;
    case LE: return less || equal;
    case GT: return !less && !equal;
    default: return !less;
    }
}

static uint64_t convert(const Instruction *in, uint64_t a) {
    Type to = in->type, from = in->from;
    if (from.kind != 'f') {
        a = extended(a, from);
        if (to.kind != 'f') return extended(a, to);
        long double exact = from.kind == 's' ? (long double)(int64_t)a : (long double)a;
        return rounded(to.bits == 32 ? (float)exact : (double)exact, to);
    }
    double x = real(a, from);
    x = in->mode == RNI ? rint(x) : in->mode == RZI ? trunc(x) : in->mode == RMI ? floor(x) : in->mode == RPI ? ceil(x) : x;
    if (to.kind == 'f') return rounded(x, to);
    int is_signed = to.kind == 's';
    double beyond = ldexp(1, to.bits - is_signed), least = is_signed ? -beyond : 0;
    if (x >= beyond) return ~0ull >> (64 - to.bits + is_signed);
    x = x != x ? 0 : x < least ? least : x;
    return is_signed ? (uint64_t)(int64_t)x : (uint64_t)x;
}

static uint64_t on_floats(const Instruction *in, uint64_t a, uint64_t b, uint64_t c) {
    Type type = in->type;
    uint64_t sign = 1ull << (type.bits - 1);
    double x = real(a, type), y = real(b, type);
    switch (in->op) {
    case ADD: return rounded(x + y, type);
    case SUB: return rounded(x - y, type);
    case MUL: return rounded(x * y, type);
    case DIV: return rounded(x / y, type);
    case RCP: return rounded(1 / x, type);
    case SQRT: return rounded(sqrt(x), type);
    case FMA: return rounded(type.bits == 32 ? fmaf(x, y, real(c, type)) : fma(x, y, real(c, type)), type);
    case NEG: return a ^ sign;
    case ABS: return a & ~sign;
    case COPYSIGN: return (a & sign) | (b & ~sign);
    case SETP: return compare(in->mode, x < y, x == y, x != x || y != y);
    default: /* MIN and MAX pass over NaN unless told not to, and put -0 below +0 */
        if (x != x || y != y) return (x != x) == (in->mode == NAN_) ? a : b;
        return (x == y ? !!signbit(x) : x < y) == (in->op == MIN) ? a : b;
    }
}

static uint64_t on_integers(const Instruction *in, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    Type type = in->type;
    int is_signed = type.kind == 's';
    uint64_t x = extended(a, type), y = extended(b, type), shift = (uint32_t)b, result = 0;
    int less = is_signed ? (int64_t)x < (int64_t)y : x < y;
    switch (in->op) {
    case ADD: return x + y;
    case SUB: return x - y;
    case MUL: case MULWIDE: return x * y;
    case MAD: case MADWIDE: return x * y + c;
    case MULHI: return is_signed ? (uint64_t)((__int128)(int64_t)x * (int64_t)y >> type.bits)
                                 : (uint64_t)((unsigned __int128)x * y >> type.bits);
    case DIV: return !y ? ~0ull : !is_signed ? x / y : y == ~0ull ? -x : (uint64_t)((int64_t)x / (int64_t)y);
    case REM: return !y ? ~0ull : !is_signed ? x % y : y == ~0ull ? 0 : (uint64_t)((int64_t)x % (int64_t)y);
    case NEG: return -x;
    case ABS: return (int64_t)x < 0 ? -x : x;
    case MIN: return less ? x : y;
    case MAX: return less ? y : x;
    case AND: return x & y;
    case OR: return x | y;
    case XOR: return x ^ y;
    case NOT: return extended(~x, type);
    case SHL: return shift > 63 ? 0 : x << shift;
    case SHR: return is_signed ? (uint64_t)((int64_t)x >> (shift > 63 ? 63 : shift)) : shift > 63 ? 0 : x >> shift;
    case SHF: /* `count` is set if the distance wraps, rather than stops at 32 */
        shift = in->count ? c & 31 : (uint32_t)c > 32 ? 32 : (uint32_t)c;
        return in->mode == L ? (y << 32 | x) << shift >> 32 : (y << 32 | x) >> shift;
    case SETP: return compare(in->mode, less, x == y, 0);
    case BFE: {
        int64_t start = b & 255, length = c & 255;
        if (start + length > type.bits) length = type.bits - start;
        if (length <= 0) return is_signed && (c & 255) && (int64_t)x < 0 ? ~0ull : 0;
        return extended(x >> start, (Type){type.kind, length});
    }
    case BFI: {
        uint64_t mask = (d & 255) > 63 ? ~0ull : (1ull << (d & 255)) - 1;
        return (c & 255) > 63 ? y : (y & ~(mask << (c & 255))) | (x & mask) << (c & 255);
    }
    default: /* PRMT: each digit of c picks a byte, or with its top bit that byte's sign */
        for (int place = 0; place < 4; place++, c >>= 4) {
            uint64_t byte = (y << 32 | x) >> 8 * (c & 7) & 255;
            result |= (c & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
        }
        return result;
    }
}

static int in_allocation(Block *block, uint64_t address, uint64_t size) {
    const uint64_t *bounds = block->launch->allocations;
    int64_t count = block->launch->allocation_count;
    for (int64_t tried = 0, i = block->last_hit; tried < count; tried++, i = i + 1 == count ? 0 : i + 1)
        if (address >= bounds[2 * i] && address < bounds[2 * i + 1])
            return block->last_hit = i, size <= bounds[2 * i + 1] - address;
    return 0;
}

static int is_orderly(Block *block, int thread, uint64_t address, uint64_t size, int writes) {
    Launch *launch = block->launch;
    for (Shadow *byte = block->shadow + address; byte < block->shadow + address + size; byte++) {
        int just_read = byte->read_in == block->phase;
        if (!writes && !byte->written_in) return FAULT("shared memory is read before it is written");
        if ((byte->written_in == block->phase && byte->writer != thread) || (writes && just_read && byte->reader != thread))
            return FAULT("two threads race for shared byte %llu with no barrier between", (unsigned long long)address);
        if (writes) byte->writer = thread, byte->written_in = block->phase;
        else byte->reader = just_read && byte->reader != thread ? -1 : thread, byte->read_in = block->phase;
    }
    return 1;
}

/* The bytes of a load or a store, or NULL after a fault. */
static char *reach(Block *block, int thread, const Instruction *in, uint64_t address) {
    Launch *launch = block->launch;
    uint64_t size = in->count * in->type.bits / 8;
    const char *verb = in->op == ST ? "store" : "load";
    if (in->mode == SHARED) address = (uint32_t)address;
    if (address % size) return (char *)(intptr_t)FAULT("a misaligned %s of %d bytes", verb, (int)size);
    int inside = in->mode == GLOBAL ? in_allocation(block, address, size)
                                    : address + size <= (uint64_t)(in->mode == PARAM ? launch->parameter_bytes : launch->shared_bytes);
    if (!inside) return (char *)(intptr_t)FAULT("a %s out of bounds, at %#llx", verb, (unsigned long long)address);
    if (in->mode == PARAM) return (char *)launch->parameters + address;
    if (launch->traced < launch->trace_room) {
        int64_t row[] = {thread, in - launch->code, address, size};
        memcpy(launch->trace + 4 * launch->traced++, row, sizeof row);
    }
    if (in->mode == GLOBAL) return (char *)address;
    return launch->find_races && !is_orderly(block, thread, address, size, in->op == ST) ? NULL : block->shared + address;
}

#define VALUE(n) (in->operands[n] < 0 ? constants[~in->operands[n]] : registers[in->operands[n]])

/* Until the thread must wait. 0 after a fault. */
static int advance(Block *block, Thread *thread, int number) {
    Launch *launch = block->launch;
    const uint64_t *constants = launch->constants;
    uint64_t *registers = thread->registers;
    for (;; launch->executed++) {
        const Instruction *in = &launch->code[thread->pc++];
        if (in->guard && (registers[in->guard] & 1) == (uint64_t)in->unless) continue;
        int size = in->type.bits / 8;
        switch (in->op) {
        case BRA: thread->pc = in->offset; break;
        case RET: return thread->state = DONE;
        case BAR: return thread->state = AT_BARRIER;
        case SHFL: return thread->state = AT_SHUFFLE;
        case MOV: registers[in->operands[0]] = VALUE(1); break;
        case SELP: registers[in->operands[0]] = VALUE(3) & 1 ? VALUE(1) : VALUE(2); break;
        case CVT: registers[in->operands[0]] = convert(in, VALUE(1)); break;
        case PACK: case UNPACK: {
            Type part = {'u', in->type.bits / in->count};
            uint64_t whole = in->op == UNPACK ? VALUE(0) : 0;
            for (int i = 0; i < in->count; i++)
                if (in->op == PACK) whole |= extended(VALUE(i + 1), part) << i * part.bits;
                else registers[in->operands[i + 1]] = whole >> i * part.bits;
            if (in->op == PACK) registers[in->operands[0]] = whole;
            break;
        }
        case LD: case ST: {
            char *memory = reach(block, number, in, VALUE(0) + in->offset);
            if (!memory) return 0;
            for (int i = 0; i < in->count; i++, memory += size) {
                uint64_t value = in->op == ST ? VALUE(i + 1) : 0;
                if (in->op == ST) memcpy(memory, &value, size);
                else memcpy(&value, memory, size), registers[in->operands[i + 1]] = extended(value, in->type);
            }
            break;
        }
        default:
            registers[in->operands[0]] = in->type.kind == 'f' ? on_floats(in, VALUE(1), VALUE(2), VALUE(3))
                                                              : on_integers(in, VALUE(1), VALUE(2), VALUE(3), VALUE(4));
        }
    }
}

static int all_alike(const Thread *threads, int count) {
    for (int i = 1; i < count; i++)
        if (threads[i].state != threads[0].state || (threads[i].state != DONE && threads[i].pc != threads[0].pc)) return 0;
    return 1;
}

/* Until the warp reaches a barrier or its end, trading values at each butterfly shuffle. */
static int advance_warp(Block *block, Thread *threads, const int32_t *order) {
    Launch *launch = block->launch;
    const uint64_t *constants = launch->constants;
    Thread *warp = threads + order[0] / 32 * 32;
    for (;;) {
        for (int i = 0; i < 32; i++)
            if (!advance(block, &threads[order[i]], order[i])) return 0;
        if (!all_alike(warp, 32)) return FAULT("only some threads of a warp reach a shuffle or a barrier");
        if (warp->state != AT_SHUFFLE) return 1;
        const Instruction *in = &launch->code[warp->pc - 1];
        uint64_t offered[32], *registers;
        for (int i = 0; i < 32; i++) registers = warp[i].registers, offered[i] = VALUE(1);
        for (int i = 0; i < 32; i++) registers = warp[i].registers, registers[in->operands[0]] = offered[(i ^ VALUE(2)) & 31];
    }
}

/* `order` lists the threads a warp at a time. 0 after a fault. */
int run_blocks(Launch *launch, const int64_t *blocks, int64_t block_count, const int32_t *order) {
    int count = launch->threads, ok = 1;
    Thread *threads = calloc(count, sizeof(Thread));
    uint64_t *registers = malloc(count * launch->registers * sizeof(uint64_t));
    Block block = {launch, malloc(launch->shared_bytes + 1), malloc((launch->shared_bytes + 1) * sizeof(Shadow)), 0, 0};
    memset(registers, 0xA5, count * launch->registers * sizeof(uint64_t));
    for (int64_t b = 0; ok && b < block_count; b++) {
        memset(block.shared, 0xFF, launch->shared_bytes);
        memset(block.shadow, 0, launch->shared_bytes * sizeof(Shadow));
        for (int i = 0; i < count; i++) {
            threads[i] = (Thread){registers + i * launch->registers, 0, RUNNING};
            threads[i].registers[TID] = i, threads[i].registers[CTAID] = blocks[b];
        }
        for (block.phase = 1; ok && threads->state != DONE; block.phase++) {
            for (int first = 0; ok && first < count; first += 32) ok = advance_warp(&block, threads, order + first);
            if (ok && !all_alike(threads, count)) ok = FAULT("only some threads of a block reach a barrier");
        }
    }
    free(threads), free(registers), free(block.shared), free(block.shadow);
    return ok;
}
