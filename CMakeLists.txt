cmake_minimum_required(VERSION 3.18...3.31)
project(kernelwise LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)

python_add_library(_kwnative MODULE WITH_SOABI
  native/call_key.c native/code.c native/control_flow.c native/dispatcher.c native/formulas.c
  native/mapping.c native/module.c native/outputs.c native/program.c native/reads.c native/routine.c
  native/threads.c)
set_target_properties(_kwnative PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(_kwnative PRIVATE -Wall)
target_link_libraries(_kwnative PRIVATE Python::NumPy Threads::Threads)

install(TARGETS _kwnative DESTINATION kernelwise)
