# The shim takes its struct layouts from the system's own headers. Without them the rest of the package still builds.
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)
if(NOT IBVERBS_INCLUDE_DIR)
  message(WARNING "infiniband/verbs.h is missing (libibverbs-dev), so `hca-emu run` will not be available")
  return()
endif()

file(GLOB_RECURSE shim_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
hca_library(hca_verbs ${shim_sources})
target_include_directories(hca_verbs SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
target_include_directories(hca_verbs PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_link_libraries(hca_verbs PRIVATE hca_engine ${CMAKE_DL_LIBS})
target_compile_options(hca_verbs PRIVATE -fno-semantic-interposition -fno-plt -ftls-model=initial-exec)
# nodelete: thread destructors and fork handlers point into the library, so dlclose must leave it mapped.
target_link_options(hca_verbs PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/versions.map"
                    "LINKER:-Bsymbolic-functions" "LINKER:-z,nodelete" "LINKER:--no-undefined")
set_property(TARGET hca_verbs APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/versions.map)
# Where a program gives libc a null pointer, the hooks pass it on.
file(GLOB libc_hooks CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/libc/*.c)
set_source_files_properties(${libc_hooks} PROPERTIES COMPILE_OPTIONS -fno-sanitize=nonnull-attribute)
# dlopen.c relies on a tail call, in debug builds too.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/libc/dlopen.c PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

hca_library(hca_exit_monitor ${CMAKE_CURRENT_LIST_DIR}/../exit_monitor/exit_monitor.c ${CMAKE_CURRENT_LIST_DIR}/stack.c
            ${CMAKE_CURRENT_LIST_DIR}/libc/next.c)
target_include_directories(hca_exit_monitor PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_link_libraries(hca_exit_monitor PRIVATE ${CMAKE_DL_LIBS})
