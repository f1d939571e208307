cmake_minimum_required(VERSION 3.24)
project(gmmhm_fast LANGUAGES CXX)

option(GMMHM_CUDA "Build the CUDA kernels when nvcc is found" ON)
option(GMMHM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(BINDING_SOURCES
    csrc/em.cpp
    csrc/image.cpp
    csrc/module.cpp
    csrc/monte_carlo.cpp
    csrc/quadrature.cpp
    kernels/mc/apply_jacobian.cpp
)
# Compiled once for each instruction set: see kernels/simd/isa.h.
set(SIMD_SOURCES
    kernels/em/cpu.cpp
    kernels/mc/draw_noise.cpp
    kernels/mc/joint.cpp
    kernels/mc/joint_positions.cpp
    kernels/mc/moment_panel.cpp
    kernels/mc/noise.cpp
    kernels/mc/sigmoid.cpp
    kernels/mc/softmax.cpp
    kernels/mc/variance.cpp
    kernels/image/align.cpp
    kernels/image/downsample.cpp
    kernels/image/resample.cpp
    kernels/quadrature/quadrature.cpp
    kernels/simd/elementwise.cpp
)
set(CUDA_SOURCES
    kernels/em/cuda.cu
)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # keeps the instruction sets apart

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_library(common INTERFACE)
target_include_directories(common INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(common INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast>")
if(OpenMP_CXX_FOUND)
    target_link_libraries(common INTERFACE OpenMP::OpenMP_CXX)
else()
    message(WARNING "OpenMP was not found: the CPU kernels will use one thread")
endif()
if(GMMHM_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(common INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
    target_link_options(common INTERFACE ${sanitizers})
endif()

pybind11_add_module(_C NO_EXTRAS ${BINDING_SOURCES})
target_link_libraries(_C PRIVATE common)
# The bindings are one translation unit, since pybind11's headers are most of the time to compile each of them.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${BINDING_SOURCES} PROPERTIES UNITY_GROUP bindings)

set(INSTRUCTION_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    list(APPEND INSTRUCTION_SETS avx2 avx512)
    set(avx2_FLAGS -mavx2 -mfma)
    set(avx512_FLAGS ${avx2_FLAGS} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU) # GCC 12 reports the placeholder operands inside these intrinsics
        list(APPEND avx512_FLAGS -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
endif()
# Of an inline function that several objects hold (std::max, say) the linker keeps the first copy. The sets
# are linked narrowest first, so a caller never gets a copy with instructions that its own set lacks.
foreach(isa ${INSTRUCTION_SETS})
    add_library(${isa} STATIC ${SIMD_SOURCES})
    target_compile_definitions(${isa} PRIVATE GMMHM_ISA=${isa})
    target_compile_options(${isa} PRIVATE ${${isa}_FLAGS})
    target_precompile_headers(${isa} PRIVATE kernels/simd/vec.h)
    target_link_libraries(${isa} PRIVATE common)
    target_link_libraries(_C PRIVATE ${isa})
endforeach()

if(GMMHM_CUDA)
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
        string(REGEX MATCH "release ([0-9.]+)" release "${banner}")
        if(release AND CMAKE_MATCH_1 VERSION_LESS 12)
            message(WARNING "nvcc ${release} is older than CUDA 12: the EM fit will run on the CPU")
            return()
        endif()
        if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
            set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real) # the driver compiles for any other GPU
        endif()
        enable_language(CUDA)
        target_sources(_C PRIVATE ${CUDA_SOURCES})
        target_compile_definitions(_C PRIVATE GMMHM_CUDA)
        target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>") # NaN still propagates
        set_target_properties(_C PROPERTIES
            CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
    endif()
endif()
