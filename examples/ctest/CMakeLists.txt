# cmake -S . -B build && cmake --build build && ctest --test-dir build --output-on-failure
cmake_minimum_required(VERSION 3.20)
project(echo LANGUAGES C)

option(LEAKY "Forget a CQ on one error path, to see what a sweep says" OFF)
find_program(HCA_EMU hca-emu REQUIRED)

foreach(program server client)
  add_executable(${program} ${program}.c connection.c)
  target_compile_options(${program} PRIVATE -g -Wall)
  target_compile_definitions(${program} PRIVATE LEAKY=$<BOOL:${LEAKY}>)
  target_link_libraries(${program} PRIVATE rdmacm ibverbs)
endforeach()

enable_testing()
set(echo sh ${CMAKE_CURRENT_SOURCE_DIR}/echo.sh ${HCA_EMU})
add_test(NAME echo COMMAND ${HCA_EMU} run --check --timeout 60 -- ${echo})
add_test(NAME echo_survives_a_lost_rtu COMMAND ${HCA_EMU} run --fault "drop mad=cm.RTU nth=1" --timeout 60 -- ${echo})
add_test(NAME error_paths COMMAND ${HCA_EMU} sweep -j 2 -- ${echo})
