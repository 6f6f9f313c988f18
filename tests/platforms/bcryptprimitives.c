// Wine 8 lacks this library, from which every wheel that is written in Rust takes random bytes.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(PVOID buffer, ULONG size);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T size) {
  return SystemFunction036(buffer, (ULONG)size);
}
