cmake_minimum_required(VERSION 3.26)
project(hca_emu LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
option(HCA_WERROR "Treat warnings as errors" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

function(hca_library name)
  add_library(${name} SHARED ${ARGN})
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE)
  target_compile_options(${name} PRIVATE -Wall -Wextra $<$<BOOL:${HCA_WERROR}>:-Werror>)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  # Binding a function at its first call takes kilobytes of the caller's stack.
  target_link_options(${name} PRIVATE "LINKER:-z,now")
  # A packet crosses many small functions in several files.
  set_target_properties(${name} PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  install(TARGETS ${name} DESTINATION hca_emu/_engine)
endfunction()

file(GLOB engine_sources CONFIGURE_DEPENDS c_ext/engine/*/*.c)
file(GLOB engine_headers CONFIGURE_DEPENDS c_ext/engine/include/hca/*.h)
hca_library(hca_engine ${engine_sources})
target_include_directories(hca_engine PUBLIC c_ext/engine/include PRIVATE c_ext/engine)
target_link_options(hca_engine PRIVATE "LINKER:--version-script=${CMAKE_SOURCE_DIR}/c_ext/engine/exports.map")
target_compile_options(hca_engine PRIVATE -fno-semantic-interposition)

add_custom_command(
  OUTPUT binding.c
  COMMAND Python::Interpreter ${CMAKE_SOURCE_DIR}/c_ext/generate_binding.py ${CMAKE_SOURCE_DIR}/c_ext/engine/include binding.c
  DEPENDS c_ext/generate_binding.py ${engine_headers})
python_add_library(_binding MODULE USE_SABI 3.11 WITH_SOABI binding.c)
target_link_libraries(_binding PRIVATE hca_engine)
install(TARGETS _binding DESTINATION hca_emu/_engine)

include(c_ext/shim/shim.cmake OPTIONAL)
