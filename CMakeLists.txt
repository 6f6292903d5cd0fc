cmake_minimum_required(VERSION 3.18...3.31)
project(shmreplay LANGUAGES CXX)

option(SHMREPLAY_WERROR "Treat warnings as errors" OFF)
option(SHMREPLAY_CRASH_POINTS "Test build: let a process kill itself at numbered points" OFF)
option(SHMREPLAY_SANITIZE "Test build: AddressSanitizer and UBSan" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS shmreplay/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})

# The core is one translation unit and the bindings another: each inlines freely, and they build in
# parallel.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set(core_sources ${sources})
list(FILTER core_sources EXCLUDE REGEX "/binding/[^/]*$")
set(binding_sources ${sources})
list(FILTER binding_sources INCLUDE REGEX "/binding/[^/]*$")
list(FILTER binding_sources EXCLUDE REGEX "/module.cpp$")
set_source_files_properties(${core_sources} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)

target_compile_features(_core PRIVATE cxx_std_17)
target_include_directories(_core PRIVATE shmreplay)
target_include_directories(_core SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_core PRIVATE Threads::Threads)
# No fused multiply-add unless asked for, so that the limiter rounds alike on every processor.
target_compile_options(_core PRIVATE -Wall -Wextra -Wshadow -Wconversion -ffp-contract=off)

# See binding/interpreter_exit.cpp.
target_link_options(_core PRIVATE LINKER:--wrap=__gxx_personality_v0)

if(SHMREPLAY_WERROR)
  target_compile_options(_core PRIVATE -Werror)
endif()
if(SHMREPLAY_CRASH_POINTS)
  target_compile_definitions(_core PRIVATE SHMREPLAY_CRASH_POINTS)
endif()
if(SHMREPLAY_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(_core PRIVATE ${sanitizers})
  target_link_options(_core PRIVATE ${sanitizers})
endif()

install(TARGETS _core LIBRARY DESTINATION shmreplay)
