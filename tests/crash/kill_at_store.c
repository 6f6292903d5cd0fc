// Kills this process just before its nth store to a range of memory. x86-64 only.
// The range is made read-only; a store that faults is counted, and let through for one instruction.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { kTrapFlag = 0x100, kPage = 4096 };

static char *first, *end;
static long stores_left;
static char* opened[2];  // a store can straddle two pages
static int opened_count;

static void on_fault(int number, siginfo_t* info, void* context) {
  char* const page = (char*)((uintptr_t)info->si_addr / kPage * kPage);
  if (page < first || page >= end || opened_count == 2) {
    signal(number, SIG_DFL);
    return;
  }
  if (opened_count == 0 && --stores_left == 0) raise(SIGKILL);
  mprotect(opened[opened_count++] = page, kPage, PROT_READ | PROT_WRITE);
  ((ucontext_t*)context)->uc_mcontext.gregs[REG_EFL] |= kTrapFlag;
}

static void on_step(int number, siginfo_t* info, void* context) {
  while (opened_count) mprotect(opened[--opened_count], kPage, PROT_READ);
  ((ucontext_t*)context)->uc_mcontext.gregs[REG_EFL] &= ~kTrapFlag;
}

void kill_at_store(char* start, char* stop, long store) {
  first = start, end = stop, stores_left = store;
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
  sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, 0);
  mprotect(first, end - first, PROT_READ);
}
