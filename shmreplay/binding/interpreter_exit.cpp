// Makes every call from C++ into Python safe while the interpreter exits.
//
// Any such call can give up the GIL: a conversion, a NumPy cast, a finalizer that an allocation
// sets off. At exit, CPython before 3.14 ends a daemon thread that asks for it back with
// pthread_exit, which unwinds the stack. Our destructors would then release Python objects without
// the GIL.
//
// The unwinder asks a "personality routine" what to do at each frame that has a destructor or a
// handler, before it runs either. The linker's --wrap option puts this one in front of the C++
// library's, for this module's frames alone. The thread sleeps here, as it does from 3.14 on. It
// holds no table's lock, since nothing calls Python under one.
#include <unistd.h>
#include <unwind.h>

extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception*, _Unwind_Context*);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class exception_class,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context) {
  const bool thread_is_being_ended = actions & _UA_FORCE_UNWIND;
  while (thread_is_being_ended) pause();
  return __real___gxx_personality_v0(version, actions, exception_class, exception, context);
}
}
