// Which instruction sets this processor and its operating system can run. Asked of the generic library.
#include <stdbool.h>
#include <string.h>

#include "program.h"

static bool is(const char *name, const char *other) { return !strcmp(name, other); }

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

// Linux gives a process room to save AMX's registers only when it asks.
static bool may_use_amx(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#else
static bool may_use_amx(void) { return true; }
#endif

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int supports(const char *name) {
    enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xE6, SAVES_TILES = 0x60000 };
    enum { AVX_VNNI = 1 << 4, AMX_TILE_AND_INT8 = 3 << 24 }; // compilers name these bits differently
    unsigned a, b, c, d, saved_registers;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return false;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) ||
        !has_all(saved_registers, SAVES_YMM))
        return false;
    if (is(name, "avx2"))
        return true;
    if (is(name, "avxvnni"))
        return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has_all(a, AVX_VNNI);
    if (!has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(saved_registers, SAVES_ZMM))
        return false;
    if (is(name, "avx512"))
        return true;
    if (!has_all(c, bit_AVX512VNNI))
        return false;
    return is(name, "avx512vnni") || (is(name, "amx") && has_all(d, AMX_TILE_AND_INT8) &&
                                      has_all(saved_registers, SAVES_TILES) && may_use_amx());
}

#else
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
enum { I8MM = 1 << 13 }; // HWCAP2_I8MM, which older C libraries lack
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & I8MM; }
#elif defined(__aarch64__) && defined(_WIN32)
#define INT8 WINDOWS_INT8 // its type of that name would clash with our format
#include <windows.h>
#undef INT8
static bool has_dot_product(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
static bool has_i8mm(void) { return false; }
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
static bool has_dot_product(void) { return true; } // every Arm Mac has it
static bool has_i8mm(void) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, NULL, 0) == 0 && value;
}
#else
static bool has_dot_product(void) { return false; }
static bool has_i8mm(void) { return false; }
#endif

int supports(const char *name) {
    return has_dot_product() && (is(name, "neon") || (is(name, "i8mm") && has_i8mm()));
}
#endif
