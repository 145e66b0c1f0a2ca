#if defined(__x86_64__)
#define KME_TARGET avx2_target
#define KME_VECTOR_BYTES 32
#define KME_X86(name) _mm256_##name
#define KME_FEATURES "avx2,fma"
#include "target-inl.h"
#endif
