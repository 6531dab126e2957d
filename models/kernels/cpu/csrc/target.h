// Compiles part of a file for more instructions than the baseline, and says which compilers can.
#pragma once

#define FOVEATE_PRAGMA(text) _Pragma(#text)

// The tests define these themselves, to run the same source on models of the instructions.
#if !defined(FOVEATE_TARGET)
#if defined(__clang__)
#define FOVEATE_TARGET(features) \
  FOVEATE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FOVEATE_END_TARGET FOVEATE_PRAGMA(clang attribute pop)
#else
#define FOVEATE_TARGET(features) FOVEATE_PRAGMA(GCC target(features))
#define FOVEATE_END_TARGET
#endif
// Stops the compiler from reordering a tile's steps, which makes it spill registers.
#if defined(__x86_64__)
#define FOVEATE_KEEP_IN_REGISTER(vector) asm volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define FOVEATE_KEEP_IN_REGISTER(vector) asm volatile("" : "+w"(vector))
#else
#define FOVEATE_KEEP_IN_REGISTER(vector) (void)0
#endif
#endif

// AVX-VNNI, AVX-512 BF16 and AMX.
#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 14 : __GNUC__ >= 11)
#define FOVEATE_RECENT_X86 1
#else
#define FOVEATE_RECENT_X86 0
#endif

// Apple's processors all have the dot products, and its compiler assumes them.
#if defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 9))
#define FOVEATE_ARM_DOT 1
#else
#define FOVEATE_ARM_DOT 0
#endif
