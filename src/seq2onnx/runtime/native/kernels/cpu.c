// Which instruction sets this processor and its operating system can run. Asked of the generic library.
#include <stdbool.h>
#include <string.h>

#include "program.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int supports(const char *instruction_set) {
    enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xE6 };
    unsigned a, b, c, d, saved_registers;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return false;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) ||
        !has_all(saved_registers, SAVES_YMM))
        return false;
    if (!strcmp(instruction_set, "avx2"))
        return true;
    if (!has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(saved_registers, SAVES_ZMM))
        return false;
    return !strcmp(instruction_set, "avx512") ||
           (!strcmp(instruction_set, "avx512vnni") && (c & bit_AVX512VNNI));
}

#else
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(_WIN32)
#define INT8 WINDOWS_INT8 // its type of that name would clash with our format
#include <windows.h>
#undef INT8
static bool has_dot_product(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dot_product(void) { return true; } // every Arm Mac has it
#else
static bool has_dot_product(void) { return false; }
#endif

int supports(const char *instruction_set) { return !strcmp(instruction_set, "neon") && has_dot_product(); }
#endif
