/* The parts of EGL 1.4 and OpenGL ES 3.1 that the runtime uses, so that a board needs no development package. */
#ifndef KERNWRIGHT_GLES_API_H
#define KERNWRIGHT_GLES_API_H

#include "driver.h"

enum {
    EGL_PBUFFER_BIT = 0x1,
    EGL_OPENGL_ES3_BIT = 0x40,
    EGL_SURFACE_TYPE = 0x3033,
    EGL_NONE = 0x3038,
    EGL_RENDERABLE_TYPE = 0x3040,
    EGL_EXTENSIONS = 0x3055,
    EGL_HEIGHT = 0x3056,
    EGL_WIDTH = 0x3057,
    EGL_DRAW = 0x3059,
    EGL_READ = 0x305A,
    EGL_CONTEXT_CLIENT_VERSION = 0x3098,
    EGL_OPENGL_ES_API = 0x30A0,
    EGL_PLATFORM_DEVICE_EXT = 0x313F,
    EGL_PLATFORM_SURFACELESS_MESA = 0x31DD
};

enum {
    GL_MAP_READ_BIT = 0x1,
    GL_TEXTURE_FETCH_BARRIER_BIT = 0x8,
    GL_BUFFER_UPDATE_BARRIER_BIT = 0x200,
    GL_SHADER_STORAGE_BARRIER_BIT = 0x2000,
    GL_OUT_OF_MEMORY = 0x505,
    GL_CONTEXT_LOST = 0x507,
    GL_VENDOR = 0x1F00,
    GL_RENDERER = 0x1F01,
    GL_VERSION = 0x1F02,
    GL_EXTENSIONS = 0x1F03,
    GL_MAJOR_VERSION = 0x821B,
    GL_MINOR_VERSION = 0x821C,
    GL_PROGRAM_BINARY_RETRIEVABLE_HINT = 0x8257,
    GL_COMPUTE_WORK_GROUP_SIZE = 0x8267,
    GL_TEXTURE0 = 0x84C0,
    GL_PROGRAM_BINARY_LENGTH = 0x8741,
    GL_BUFFER_SIZE = 0x8764,
    GL_RGBA32F = 0x8814,
    GL_RGBA16F = 0x881A,
    GL_STREAM_DRAW = 0x88E0,
    GL_STREAM_READ = 0x88E1,
    GL_STATIC_COPY = 0x88E6,
    GL_COMPILE_STATUS = 0x8B81,
    GL_LINK_STATUS = 0x8B82,
    GL_TEXTURE_BUFFER = 0x8C2A,
    GL_MAX_TEXTURE_BUFFER_SIZE = 0x8C2B,
    GL_COPY_READ_BUFFER = 0x8F36,
    GL_COPY_WRITE_BUFFER = 0x8F37,
    GL_SHADER_STORAGE_BUFFER = 0x90D2,
    GL_MAX_SHADER_STORAGE_BLOCK_SIZE = 0x90DE,
    GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT = 0x90DF,
    GL_TEXTURE_BUFFER_OFFSET_ALIGNMENT = 0x919F,
    GL_COMPUTE_SHADER = 0x91B9,
    GL_MAX_COMPUTE_WORK_GROUP_COUNT = 0x91BE,
    GL_UNIFORM = 0x92E1,
    GL_ACTIVE_RESOURCES = 0x92F5,
    GL_LOCATION = 0x930E
};
#define GL_ALL_BARRIER_BITS 0xFFFFFFFFu

/* Every handle of EGL is a void pointer here. */
#define KW_EGL_FUNCTIONS(X) \
    X(kw_function, GetProcAddress, (const char *)) \
    X(int32_t, GetError, (void)) \
    X(void *, GetDisplay, (void *)) \
    X(unsigned, Initialize, (void *, int32_t *, int32_t *)) \
    X(const char *, QueryString, (void *, int32_t)) \
    X(unsigned, QueryAPI, (void)) \
    X(unsigned, BindAPI, (unsigned)) \
    X(unsigned, ChooseConfig, (void *, const int32_t *, void **, int32_t, int32_t *)) \
    X(void *, CreateContext, (void *, void *, void *, const int32_t *)) \
    X(unsigned, DestroyContext, (void *, void *)) \
    X(void *, CreatePbufferSurface, (void *, void *, const int32_t *)) \
    X(unsigned, DestroySurface, (void *, void *)) \
    X(unsigned, MakeCurrent, (void *, void *, void *, void *)) \
    X(void *, GetCurrentContext, (void)) \
    X(void *, GetCurrentDisplay, (void)) \
    X(void *, GetCurrentSurface, (int32_t))

#define KW_GL_FUNCTIONS(X) \
    X(unsigned, GetError, (void)) \
    X(const char *, GetString, (unsigned)) \
    X(void, GetIntegerv, (unsigned, int32_t *)) \
    X(void, GetInteger64v, (unsigned, int64_t *)) \
    X(void, GetIntegeri_v, (unsigned, unsigned, int32_t *)) \
    X(void, GetShaderPrecisionFormat, (unsigned, unsigned, int32_t *, int32_t *)) \
    X(void, Flush, (void)) \
    X(void, Finish, (void)) \
    X(void, MemoryBarrier, (unsigned)) \
    X(void, GenBuffers, (int, unsigned *)) \
    X(void, DeleteBuffers, (int, const unsigned *)) \
    X(unsigned char, IsBuffer, (unsigned)) \
    X(void, BindBuffer, (unsigned, unsigned)) \
    X(void, BindBufferRange, (unsigned, unsigned, unsigned, intptr_t, intptr_t)) \
    X(void, BufferData, (unsigned, intptr_t, const void *, unsigned)) \
    X(void, GetBufferParameteri64v, (unsigned, unsigned, int64_t *)) \
    X(void, CopyBufferSubData, (unsigned, unsigned, intptr_t, intptr_t, intptr_t)) \
    X(void *, MapBufferRange, (unsigned, intptr_t, intptr_t, unsigned)) \
    X(unsigned char, UnmapBuffer, (unsigned)) \
    X(void, GenTextures, (int, unsigned *)) \
    X(void, DeleteTextures, (int, const unsigned *)) \
    X(void, ActiveTexture, (unsigned)) \
    X(void, BindTexture, (unsigned, unsigned)) \
    X(unsigned, CreateShader, (unsigned)) \
    X(void, DeleteShader, (unsigned)) \
    X(void, ShaderSource, (unsigned, int, const char *const *, const int32_t *)) \
    X(void, CompileShader, (unsigned)) \
    X(void, GetShaderiv, (unsigned, unsigned, int32_t *)) \
    X(void, GetShaderInfoLog, (unsigned, int, int *, char *)) \
    X(unsigned, CreateProgram, (void)) \
    X(void, DeleteProgram, (unsigned)) \
    X(void, AttachShader, (unsigned, unsigned)) \
    X(void, DetachShader, (unsigned, unsigned)) \
    X(void, LinkProgram, (unsigned)) \
    X(void, ProgramParameteri, (unsigned, unsigned, int32_t)) \
    X(void, ProgramBinary, (unsigned, unsigned, const void *, int)) \
    X(void, GetProgramBinary, (unsigned, int, int *, unsigned *, void *)) \
    X(void, GetProgramiv, (unsigned, unsigned, int32_t *)) \
    X(void, GetProgramInfoLog, (unsigned, int, int *, char *)) \
    X(void, GetProgramInterfaceiv, (unsigned, unsigned, unsigned, int32_t *)) \
    X(void, GetProgramResourceiv, (unsigned, unsigned, unsigned, int, const unsigned *, int, int *, int32_t *)) \
    X(void, UseProgram, (unsigned)) \
    X(void, Uniform1i, (int32_t, int32_t)) \
    X(void, DispatchCompute, (unsigned, unsigned, unsigned))

typedef struct {
    KW_EGL_FUNCTIONS(KW_FUNCTION_POINTER)
} egl_functions;

typedef struct {
    KW_GL_FUNCTIONS(KW_FUNCTION_POINTER)
    /* These are of use only where the context lists their extensions. */
    void (*BufferStorageEXT)(unsigned, intptr_t, const void *, unsigned);
    void (*TexBufferRangeEXT)(unsigned, unsigned, unsigned, intptr_t, intptr_t);
} gl_functions;

#endif
