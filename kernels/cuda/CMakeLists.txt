# MXQUANT_CUDA, as a CMake define or else an environment variable: ON, OFF, or AUTO to build if that works.
if(NOT DEFINED MXQUANT_CUDA)
  set(MXQUANT_CUDA "$ENV{MXQUANT_CUDA}")
endif()
string(TOUPPER "${MXQUANT_CUDA}" mode)
if(mode MATCHES "^(OFF|0|FALSE|NO)$")
  return()
elseif(mode MATCHES "^(ON|1|TRUE|YES)$")
  set(required TRUE)
elseif(mode MATCHES "^(AUTO)?$")
  set(required FALSE)
else()
  message(FATAL_ERROR "MXQUANT_CUDA=${MXQUANT_CUDA} is not supported; use ON, OFF or AUTO")
endif()

# pip hides the output of a build that succeeds, so the reason is also installed, for mxquant/backends/cuda.py to show.
set(report "${CMAKE_CURRENT_BINARY_DIR}/cuda_not_built.txt")
function(report_no_kernels reason)
  if(required)
    message(FATAL_ERROR "No CUDA kernels: ${reason}.\n${ARGN}")
  endif()
  message(WARNING "No CUDA kernels: ${reason}.\n${ARGN}")
  file(WRITE "${report}" "${reason}\n${ARGN}")
  install(FILES "${report}" DESTINATION mxquant)
endfunction()

set(wanted "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT wanted)
  set(wanted "$ENV{CUDAARCHS}")
endif()
# The compiler is tried out for sm_80. Left unset, CMake would cache nvcc's default, which the next run would take for
# the user's choice.
set(CMAKE_CUDA_ARCHITECTURES 80)

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(MXQUANT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT MXQUANT_NVCC)
    report_no_kernels("no working nvcc was found; put it on PATH, or name it in CUDACXX")
    return()
  endif()
  set(ENV{CUDACXX} "${MXQUANT_NVCC}")
endif()

# A failure in enable_language is fatal, so another CMake process tries it first. check_language would ignore most of
# these variables, and drop the compiler's message.
set(trial "${CMAKE_CURRENT_BINARY_DIR}/trial")
file(WRITE "${trial}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.24)\nproject(trial CUDA)\n")
set(defines)
foreach(name MAKE_PROGRAM TOOLCHAIN_FILE CUDA_COMPILER CUDA_HOST_COMPILER CUDA_FLAGS CUDA_ARCHITECTURES)
  if(CMAKE_${name})
    string(REPLACE ";" "\\;" value "${CMAKE_${name}}")
    list(APPEND defines "-DCMAKE_${name}=${value}")
  endif()
endforeach()
execute_process(COMMAND "${CMAKE_COMMAND}" --fresh -S "${trial}" -B "${trial}/build" -G "${CMAKE_GENERATOR}" ${defines}
                RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(failed)
  report_no_kernels("no working nvcc was found: it could not compile a test program with its host compiler" "${log}")
  return()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  report_no_kernels("they need nvcc 12.0 or later, not ${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()

# With no GPU, this variable holds a message instead of a list.
set(present "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
list(FILTER present INCLUDE REGEX "^[0-9]")
set(architectures "${wanted}")
if(wanted STREQUAL "native")
  set(architectures "${present}")
endif()
# The kernels need sm_75. Some environments list older GPUs for every build; those are left to the reference.
list(FILTER architectures EXCLUDE REGEX "^(([1-6][0-9]|7[0-4])([^0-9].*)?|all|all-major|)$")
set(from_one_ptx)
if(NOT architectures)
  # No kernel uses an instruction after sm_90's, so its PTX is made once and assembled for each later GPU. The library
  # holds it too, for the driver to assemble for the others. Blackwell's two would add a third to every install's time.
  set(architectures 75-real 80-real)
  set(later compute_90,sm_90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    foreach(major 10 12)
      if(wanted MATCHES "^all" OR ";${present}" MATCHES ";${major}[0-9]")
        string(APPEND later ,sm_${major}0)
      endif()
    endforeach()
  endif()
  set(from_one_ptx "--generate-code=arch=compute_90,code=[${later}]")
  if(wanted AND NOT wanted MATCHES "^all")
    message(WARNING "CUDAARCHS=${wanted} gives no GPU of compute capability 7.5 or later; using the default list")
  endif()
endif()
# CMake itself would stop at a malformed entry.
if(NOT "${architectures};" MATCHES "^([0-9]+[a-z]?(-real|-virtual)?;)+$")
  report_no_kernels("CUDAARCHS=${wanted} is not supported; use native, or a list such as 80;90-real")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cu)
# nvcc spends seconds on its own headers for each file, so it gets one that includes them all.
list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${sources})
file(GENERATE OUTPUT all.cu CONTENT "${includes}")
add_library(mxquant_cuda MODULE "${CMAKE_CURRENT_BINARY_DIR}/all.cu")
target_compile_options(mxquant_cuda PRIVATE --threads=0 ${from_one_ptx})
set_target_properties(
  mxquant_cuda
  PROPERTIES CUDA_ARCHITECTURES "${architectures}"
             CUDA_RUNTIME_LIBRARY Static
             CUDA_STANDARD 17
             CUDA_STANDARD_REQUIRED ON
             CUDA_VISIBILITY_PRESET hidden)
# Exact bytes need one IEEE rounding for each operation, and subnormals.
target_compile_options(mxquant_cuda PRIVATE --fmad=false --ftz=false --prec-div=true -Xcompiler=-ffp-contract=off
                                            -Xfatbin=-compress-all)
# Keeps this copy of the CUDA runtime apart from torch's.
target_link_options(mxquant_cuda PRIVATE LINKER:--exclude-libs,ALL)

if(required)
  install(TARGETS mxquant_cuda LIBRARY DESTINATION mxquant)
  return()
endif()
# A target of the main build would fail it, so an optional library is built by the install step, which can carry on.
set_target_properties(mxquant_cuda PROPERTIES EXCLUDE_FROM_ALL TRUE)
install(CODE "set(build [[${CMAKE_BINARY_DIR}]])\nset(report [[${report}]])")
install(CODE [[
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${build}" --target mxquant_cuda --config "$<CONFIG>"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(WARNING "No CUDA kernels: nvcc failed to build them.\n${log}")
    file(WRITE "${report}" "nvcc failed to build them\n${log}")
    file(INSTALL "${report}" DESTINATION "${CMAKE_INSTALL_PREFIX}/mxquant")
  else()
    file(INSTALL "$<TARGET_FILE:mxquant_cuda>" TYPE MODULE DESTINATION "${CMAKE_INSTALL_PREFIX}/mxquant")
  endif()
]])
