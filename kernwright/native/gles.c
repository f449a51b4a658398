/* The runtime on OpenGL ES 3.1, with a context from EGL that needs no window. */
#include "gles_api.h"

#include <stdlib.h>
#include <string.h>

enum { STAGING_BYTES = 2 << 20 };

typedef struct {
    egl_functions egl;
    gl_functions gl;
} gles_functions;

/* Displays are never terminated: EGL gives the same one to the application, if that asks for the same device. */
typedef struct {
    kw_driver base;
    gles_functions functions;
    void *displays[KW_MOST_DEVICES];
    kw_device *asked[KW_MOST_DEVICES]; /* Even a question needs a context. `open` takes it over. */
} gles_driver;

/* What can be current on a thread. */
typedef struct {
    void *display, *draw, *read, *context;
} gles_binding;

typedef struct {
    kw_device base;
    egl_functions egl;
    gl_functions gl;
    gles_binding own, displaced;
    int adopted, has_immutable_buffers;
    kw_shader_limits limits;
    /* Drivers move a buffer to host memory, for good, once the host maps it or often writes to it. So every transfer
       is a copy on the device, to or from one of these. */
    unsigned inbound, outbound;
    size_t staged; /* The bytes that were written since the last wait, which the driver may still be holding. */
} gles_device;

typedef struct {
    kw_buffer base;
    unsigned name;
    int wrapped;
} gles_buffer;

typedef struct {
    kw_program base;
    unsigned name;
    uint32_t local[3];
    /* The compiler drops uniforms that have no effect, and setting one of those may be an error. */
    char has_uniform[KW_MOST_ARGUMENTS];
} gles_program;

typedef struct {
    unsigned *textures; /* One place for each argument. */
    uint32_t buffers;
    int bound;
} gles_step;

typedef struct {
    kw_chain base;
    kw_launch *launches;
    gles_step *steps;
} gles_chain;

/* ---- Finding the driver ---- */

typedef struct {
    const egl_functions *egl;
    void *library;
} gl_sources;

/* Before EGL 1.5, eglGetProcAddress need know only extensions. */
static kw_function find_in_gl(void *context, const char *name)
{
    const gl_sources *const sources = context;
    const kw_function exported = sources->library ? kw_symbol(sources->library, name) : NULL;
    return exported ? exported : sources->egl->GetProcAddress(name);
}

static kw_status find_gles(kw_error *error, gles_functions *found)
{
    static const char *const egl_libraries[] = { "libEGL.so.1", "libEGL.so" };
    static const char *const gl_libraries[] = { "libGLESv2.so.2", "libGLESv3.so", "libGLESv2.so" };
    static const char *const egl_names[] = { KW_EGL_FUNCTIONS(KW_FUNCTION_NAME) };
    static const char *const gl_names[] = { KW_GL_FUNCTIONS(KW_FUNCTION_NAME) };
    static const char *const optional_names[] = { "BufferStorageEXT", "TexBufferRangeEXT" };
    void *const egl = kw_open_library(egl_libraries, KW_COUNT(egl_libraries));
    if (!egl || kw_find_functions(&found->egl, "egl", egl_names, KW_COUNT(egl_names), kw_symbol, egl)) {
        return kw_fail(error, KW_NO_DRIVER, 0, "no libEGL.so with EGL 1.4 was found");
    }
    gl_sources sources = { &found->egl, kw_open_library(gl_libraries, KW_COUNT(gl_libraries)) };
    const char *const missing = kw_find_functions(&found->gl, "gl", gl_names, KW_COUNT(gl_names), find_in_gl, &sources);
    if (missing) return kw_fail(error, KW_NO_DRIVER, 0, "OpenGL ES 3.1 is needed, and there is no gl%s", missing);
    void *const optional = (char *)&found->gl + offsetof(gl_functions, BufferStorageEXT);
    kw_find_functions(optional, "gl", optional_names, KW_COUNT(optional_names), find_in_gl, &sources);
    return KW_OK;
}

static int has_word(const char *words, const char *word)
{
    const size_t length = strlen(word);
    for (const char *at = words; at && (at = strstr(at, word)); at += length) {
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0')) return 1;
    }
    return 0;
}

static void add_display(gles_driver *self, void *display)
{
    if (display && self->functions.egl.Initialize(display, NULL, NULL)) {
        self->displays[self->base.device_count++] = display;
    }
}

static void list_displays(gles_driver *self)
{
    typedef unsigned (*device_lister)(int32_t, void **, int32_t *);
    typedef void *(*display_getter)(unsigned, void *, const int32_t *);
    const egl_functions *const egl = &self->functions.egl;
    const char *const extensions = egl->QueryString(NULL, EGL_EXTENSIONS);
    const device_lister list = (device_lister)egl->GetProcAddress("eglQueryDevicesEXT");
    const display_getter get = (display_getter)egl->GetProcAddress("eglGetPlatformDisplayEXT");
    void *devices[KW_MOST_DEVICES];
    int32_t count = 0;
    if (list && get && has_word(extensions, "EGL_EXT_platform_device")) list(KW_MOST_DEVICES, devices, &count);
    for (int32_t i = 0; i < count; i++) add_display(self, get(EGL_PLATFORM_DEVICE_EXT, devices[i], NULL));
    /* The drivers of phones and boards do not list devices, and have only one. */
    if (!self->base.device_count && get && has_word(extensions, "EGL_MESA_platform_surfaceless")) {
        add_display(self, get(EGL_PLATFORM_SURFACELESS_MESA, NULL, NULL));
    }
    if (!self->base.device_count) add_display(self, egl->GetDisplay(NULL));
}

static kw_status gles_load(kw_error *error, kw_driver **driver)
{
    gles_functions functions;
    KW_TRY(find_gles(error, &functions));
    gles_driver *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    self->functions = functions;
    list_displays(self);
    *driver = &self->base;
    return KW_OK;
}

/* ---- Contexts ---- */

static kw_status egl_failed(const gles_device *self, kw_status status, const char *action)
{
    const int32_t code = self->egl.GetError();
    return kw_fail(self->base.error, status, code, "EGL could not %s (error %#x)", action, (unsigned)code);
}

/* Takes all pending errors, and returns the first. A context that is lost may never run out of them. */
static unsigned take_error(const gles_device *self)
{
    const unsigned first = self->gl.GetError();
    for (int i = 0; first && i < 8 && self->gl.GetError(); i++) continue;
    return first;
}

static kw_status checked(const gles_device *self, const char *action)
{
    const unsigned code = take_error(self);
    const kw_status other = code == GL_CONTEXT_LOST ? KW_DEVICE_LOST : KW_DRIVER_FAILED;
    if (!code) return KW_OK;
    return kw_fail(self->base.error, code == GL_OUT_OF_MEMORY ? KW_OUT_OF_MEMORY : other, (int32_t)code,
                   "OpenGL ES could not %s (error %#x)", action, code);
}

static gles_binding current_binding(const egl_functions *egl)
{
    return (gles_binding){
        egl->GetCurrentDisplay(), egl->GetCurrentSurface(EGL_DRAW), egl->GetCurrentSurface(EGL_READ),
        egl->GetCurrentContext()
    };
}

/* Every function that calls OpenGL ES starts with this. */
static kw_status enter(gles_device *self)
{
    if (self->egl.GetCurrentContext() == self->own.context) {
        if (self->adopted) take_error(self); /* It is the application's. */
        return KW_OK;
    }
    if (self->adopted) return kw_fail(self->base.error, KW_INVALID, 0, "the application's context is not current");
    self->displaced = current_binding(&self->egl);
    if (self->egl.MakeCurrent(self->own.display, self->own.draw, self->own.read, self->own.context)) return KW_OK;
    return egl_failed(self, KW_DRIVER_FAILED, "make its context current");
}

static void gles_leave_thread(kw_device *device)
{
    const gles_device *const self = (gles_device *)device;
    const gles_binding *const before = &self->displaced;
    if (self->adopted || !self->own.context || self->egl.GetCurrentContext() != self->own.context) return;
    if (!before->context || !self->egl.MakeCurrent(before->display, before->draw, before->read, before->context)) {
        self->egl.MakeCurrent(self->own.display, NULL, NULL, NULL);
    }
}

static kw_status make_context(gles_device *self)
{
    static const int32_t version[] = { EGL_CONTEXT_CLIENT_VERSION, 3, EGL_NONE };
    static const int32_t one_pixel[] = { EGL_WIDTH, 1, EGL_HEIGHT, 1, EGL_NONE };
    const egl_functions *const egl = &self->egl;
    void *const display = self->own.display, *config;
    const int surfaceless = has_word(egl->QueryString(display, EGL_EXTENSIONS), "EGL_KHR_surfaceless_context");
    const int32_t wanted[] = {
        EGL_RENDERABLE_TYPE, EGL_OPENGL_ES3_BIT, EGL_SURFACE_TYPE, surfaceless ? 0 : EGL_PBUFFER_BIT, EGL_NONE
    };
    int32_t count = 0;
    if (!egl->ChooseConfig(display, wanted, &config, 1, &count) || !count) {
        return egl_failed(self, KW_NO_DEVICE, "find a config for OpenGL ES 3");
    }
    const unsigned threads_api = egl->QueryAPI();
    egl->BindAPI(EGL_OPENGL_ES_API);
    self->own.context = egl->CreateContext(display, config, NULL, version);
    const kw_status status = self->own.context ? KW_OK : egl_failed(self, KW_NO_DEVICE, "create a context");
    egl->BindAPI(threads_api);
    if (status != KW_OK || surfaceless) return status;
    self->own.draw = self->own.read = egl->CreatePbufferSurface(display, config, one_pixel);
    return self->own.draw ? KW_OK : egl_failed(self, KW_NO_DEVICE, "create a surface");
}

/* ---- Devices ---- */

static const char *get_string(const gles_device *self, unsigned name)
{
    const char *const text = self->gl.GetString(name);
    return text ? text : "";
}

static uint32_t get_integer(const gles_device *self, unsigned name)
{
    int32_t value = 0;
    self->gl.GetIntegerv(name, &value);
    return (uint32_t)value;
}

static void get_limits(gles_device *self)
{
    kw_shader_limits *const limits = &self->limits;
    const char *const extensions = get_string(self, GL_EXTENSIONS);
    int64_t block_size = 0;
    self->has_immutable_buffers = has_word(extensions, "GL_EXT_buffer_storage");
    /* A size of 2 GiB or more comes back negative from a driver that keeps it in 32 bits. */
    self->gl.GetInteger64v(GL_MAX_SHADER_STORAGE_BLOCK_SIZE, &block_size);
    limits->most_buffer_bytes = (uint64_t)block_size;
    limits->buffer_alignment = get_integer(self, GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT);
    for (unsigned axis = 0; axis < 3; axis++) {
        self->gl.GetIntegeri_v(GL_MAX_COMPUTE_WORK_GROUP_COUNT, axis, (int32_t *)&limits->most_groups[axis]);
    }
    if (has_word(extensions, "GL_EXT_texture_buffer")) {
        limits->most_texels = get_integer(self, GL_MAX_TEXTURE_BUFFER_SIZE);
        limits->texel_alignment = get_integer(self, GL_TEXTURE_BUFFER_OFFSET_ALIGNMENT);
    }
}

static kw_status describe(gles_device *self)
{
    kw_identity *const identity = &self->base.identity;
    KW_TRY(enter(self));
    kw_set_text(identity->name, get_string(self, GL_RENDERER));
    kw_set_text(identity->version, get_string(self, GL_VERSION));
    kw_set_text(identity->driver, get_string(self, GL_VENDOR));
    identity->is_gpu = !strstr(identity->name, "llvmpipe") && !strstr(identity->name, "softpipe") &&
                       !strstr(identity->name, "SwiftShader");
    if (get_integer(self, GL_MAJOR_VERSION) * 10 + get_integer(self, GL_MINOR_VERSION) < 31) {
        return kw_fail(self->base.error, KW_NO_DEVICE, 0, "%s does not have OpenGL ES 3.1", identity->name);
    }
    get_limits(self);
    self->gl.GenBuffers(1, &self->inbound);
    self->gl.GenBuffers(1, &self->outbound);
    return checked(self, "describe the device");
}

static void gles_close(kw_device *device)
{
    gles_device *const self = (gles_device *)device;
    if (!self) return;
    if (self->inbound && enter(self) == KW_OK) {
        self->gl.DeleteBuffers(1, &self->inbound);
        self->gl.DeleteBuffers(1, &self->outbound);
        if (!self->adopted) self->gl.Finish();
    }
    gles_leave_thread(device);
    if (!self->adopted && self->own.draw) self->egl.DestroySurface(self->own.display, self->own.draw);
    if (!self->adopted && self->own.context) self->egl.DestroyContext(self->own.display, self->own.context);
    free(self);
}

/* Makes a context on the binding's display, unless it has one. */
static kw_status new_device(kw_error *error, const gles_functions *functions, gles_binding binding, kw_device **device)
{
    gles_device *const self = kw_new(error, 1, sizeof *self);
    if (!self) return KW_OUT_OF_MEMORY;
    self->base.error = error;
    self->egl = functions->egl;
    self->gl = functions->gl;
    self->own = binding;
    self->adopted = binding.context != NULL;
    kw_status status = self->adopted ? KW_OK : make_context(self);
    if (status == KW_OK) status = describe(self);
    if (status == KW_OK) {
        gles_leave_thread(*device = &self->base);
    } else {
        gles_close(&self->base);
    }
    return status;
}

static kw_status open_for_questions(gles_driver *self, uint32_t index)
{
    KW_TRY(kw_check_index(&self->base, index));
    if (self->asked[index]) return KW_OK;
    const gles_binding binding = { .display = self->displays[index] };
    return new_device(self->base.error, &self->functions, binding, &self->asked[index]);
}

static kw_status gles_open(kw_driver *driver, uint32_t index, kw_device **device)
{
    gles_driver *const self = (gles_driver *)driver;
    KW_TRY(open_for_questions(self, index));
    *device = self->asked[index];
    self->asked[index] = NULL;
    return KW_OK;
}

static kw_status gles_adopt(kw_error *error, const kw_handles *handles, kw_device **device)
{
    gles_functions functions;
    (void)handles;
    KW_TRY(find_gles(error, &functions));
    const gles_binding binding = current_binding(&functions.egl);
    if (!binding.context) return kw_fail(error, KW_INVALID, 0, "no EGL context is current on this thread");
    return new_device(error, &functions, binding, device);
}

static void gles_unload(kw_driver *driver)
{
    for (uint32_t i = 0; driver && i < driver->device_count; i++) gles_close(((gles_driver *)driver)->asked[i]);
    free(driver);
}

static kw_status gles_identify(kw_driver *driver, uint32_t index, kw_identity *identity)
{
    gles_driver *const self = (gles_driver *)driver;
    KW_TRY(open_for_questions(self, index));
    *identity = self->asked[index]->identity;
    return KW_OK;
}

static kw_status answer_question(gles_device *self, kw_question question, kw_bytes *answer)
{
    /* Some names stand for a list, such as that of the compressed formats, and the driver writes all of it. */
    union {
        int32_t narrow[2048];
        int64_t wide[1024];
    } values = { { 0 } };
    const void *data = &values;
    size_t size = sizeof(int32_t);
    KW_TRY(enter(self));
    switch (question.topic) {
    case KW_ASK_GL_STRING:
        size = strlen(data = get_string(self, question.name));
        break;
    case KW_ASK_GL_INTEGER:
        self->gl.GetIntegerv(question.name, values.narrow);
        break;
    case KW_ASK_GL_INTEGER64:
        self->gl.GetInteger64v(question.name, values.wide);
        size = sizeof(int64_t);
        break;
    case KW_ASK_GL_INDEXED_INTEGER:
        self->gl.GetIntegeri_v(question.name, question.index, values.narrow);
        break;
    case KW_ASK_GL_PRECISION:
        self->gl.GetShaderPrecisionFormat(question.name, question.index, values.narrow + 1, values.narrow);
        break;
    default:
        return kw_fail(self->base.error, KW_INVALID, 0, "OpenGL ES has no topic %d", (int)question.topic);
    }
    KW_TRY(checked(self, "answer"));
    return kw_copy_bytes(self->base.error, data, size, answer);
}

static kw_status gles_ask(kw_driver *driver, uint32_t index, kw_question question, kw_bytes *answer)
{
    gles_driver *const self = (gles_driver *)driver;
    KW_TRY(open_for_questions(self, index));
    const kw_status status = answer_question((gles_device *)self->asked[index], question, answer);
    gles_leave_thread(self->asked[index]);
    return status;
}

static kw_status gles_flush(kw_device *device)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(enter(self));
    self->gl.Flush();
    return KW_OK;
}

static kw_status gles_finish(kw_device *device)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(enter(self));
    self->gl.Finish();
    self->staged = 0;
    return checked(self, "finish its work");
}

/* ---- Buffers ---- */

static unsigned name_of(const kw_buffer *buffer)
{
    return buffer ? ((const gles_buffer *)buffer)->name : 0;
}

static void gles_free_buffer(kw_device *device, kw_buffer *buffer)
{
    gles_device *const self = (gles_device *)device;
    const gles_buffer *const own = (gles_buffer *)buffer;
    if (own && !own->wrapped && enter(self) == KW_OK) self->gl.DeleteBuffers(1, &own->name);
    free(buffer);
}

static kw_status gles_allocate(kw_device *device, uint64_t size, kw_buffer **buffer)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(kw_check_size(device->error, size));
    KW_TRY(enter(self));
    gles_buffer *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    own->base.size = size;
    self->gl.GenBuffers(1, &own->name);
    self->gl.BindBuffer(GL_SHADER_STORAGE_BUFFER, own->name);
    if (self->has_immutable_buffers) {
        self->gl.BufferStorageEXT(GL_SHADER_STORAGE_BUFFER, (intptr_t)size, NULL, 0);
    } else {
        self->gl.BufferData(GL_SHADER_STORAGE_BUFFER, (intptr_t)size, NULL, GL_STATIC_COPY);
    }
    const kw_status status = checked(self, "allocate a buffer");
    if (status == KW_OK) {
        *buffer = &own->base;
    } else {
        gles_free_buffer(device, &own->base);
    }
    return status;
}

static kw_status gles_wrap(kw_device *device, uint64_t handle, uint64_t size, kw_buffer **buffer)
{
    gles_device *const self = (gles_device *)device;
    const unsigned name = (unsigned)handle;
    int64_t own_size = 0;
    (void)size;
    KW_TRY(enter(self));
    if (!self->gl.IsBuffer(name)) return kw_fail(device->error, KW_INVALID, 0, "%u is not the name of a buffer", name);
    self->gl.BindBuffer(GL_COPY_READ_BUFFER, name);
    self->gl.GetBufferParameteri64v(GL_COPY_READ_BUFFER, GL_BUFFER_SIZE, &own_size);
    gles_buffer *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    *own = (gles_buffer){ .base = { (uint64_t)own_size }, .name = name, .wrapped = 1 };
    *buffer = &own->base;
    return KW_OK;
}

static void copy_range(const gles_device *self, unsigned to, uint64_t to_start, unsigned from, uint64_t from_start,
                       uint64_t size)
{
    self->gl.MemoryBarrier(GL_BUFFER_UPDATE_BARRIER_BIT);
    self->gl.BindBuffer(GL_COPY_READ_BUFFER, from);
    self->gl.BindBuffer(GL_COPY_WRITE_BUFFER, to);
    self->gl.CopyBufferSubData(GL_COPY_READ_BUFFER, GL_COPY_WRITE_BUFFER, (intptr_t)from_start, (intptr_t)to_start,
                               (intptr_t)size);
}

static kw_status gles_write(kw_device *device, kw_buffer *buffer, uint64_t start, const void *data, size_t size)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    KW_TRY(enter(self));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done < STAGING_BYTES ? size - done : STAGING_BYTES;
        if (self->staged + piece > 2 * STAGING_BYTES) KW_TRY(gles_finish(device));
        self->gl.BindBuffer(GL_COPY_READ_BUFFER, self->inbound);
        self->gl.BufferData(GL_COPY_READ_BUFFER, (intptr_t)piece, (const char *)data + done, GL_STREAM_DRAW);
        copy_range(self, name_of(buffer), start + done, self->inbound, 0, piece);
        self->staged += piece;
    }
    return checked(self, "write to a buffer");
}

static kw_status gles_read(kw_device *device, kw_buffer *buffer, uint64_t start, void *data, size_t size)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(kw_check_range(device->error, buffer, start, size));
    KW_TRY(enter(self));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done < STAGING_BYTES ? size - done : STAGING_BYTES;
        self->gl.BindBuffer(GL_COPY_WRITE_BUFFER, self->outbound);
        self->gl.BufferData(GL_COPY_WRITE_BUFFER, (intptr_t)piece, NULL, GL_STREAM_READ);
        copy_range(self, self->outbound, 0, name_of(buffer), start + done, piece);
        const void *const mapped = self->gl.MapBufferRange(GL_COPY_WRITE_BUFFER, 0, (intptr_t)piece, GL_MAP_READ_BIT);
        if (mapped) memcpy((char *)data + done, mapped, piece);
        const int intact = mapped && self->gl.UnmapBuffer(GL_COPY_WRITE_BUFFER);
        KW_TRY(checked(self, "read a buffer"));
        if (!intact) return kw_fail(device->error, KW_DRIVER_FAILED, 0, "the driver lost a buffer's contents");
        self->staged = 0;
    }
    return KW_OK;
}

static kw_status gles_copy(kw_device *device, kw_buffer *to, uint64_t to_start, kw_buffer *from, uint64_t from_start,
                           uint64_t size)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(kw_check_copy(device->error, to, to_start, from, from_start, size));
    KW_TRY(enter(self));
    if (size) copy_range(self, name_of(to), to_start, name_of(from), from_start, size);
    return checked(self, "copy between buffers");
}

/* ---- Programs ---- */

static int32_t program_value(const gles_device *self, const gles_program *program, unsigned name)
{
    int32_t value = 0;
    self->gl.GetProgramiv(program->name, name, &value);
    return value;
}

/* A binary starts with the driver's number for its format. */
static int load_binary(const gles_device *self, const kw_source *source, const gles_program *program)
{
    uint32_t format;
    if (source->binary_size <= sizeof format || source->binary_size > INT32_MAX) return 0;
    memcpy(&format, source->binary, sizeof format);
    self->gl.ProgramBinary(program->name, format, (const char *)source->binary + sizeof format,
                           (int)(source->binary_size - sizeof format));
    return !take_error(self) && program_value(self, program, GL_LINK_STATUS);
}

static kw_status build_failed(const gles_device *self, void (*get_log)(unsigned, int, int *, char *), unsigned name)
{
    kw_error *const error = self->base.error;
    kw_fail(error, KW_BUILD_FAILED, 0, "the compiler gave no log");
    get_log(name, sizeof error->message, NULL, error->message);
    return KW_BUILD_FAILED;
}

static kw_status compile(const gles_device *self, const kw_source *source, const gles_program *program)
{
    const char *const text = source->code;
    const int32_t length = (int32_t)source->code_size;
    if (!length || source->code_size > INT32_MAX) {
        return kw_fail(self->base.error, KW_BUILD_FAILED, 0, "a source cannot have %zu bytes", source->code_size);
    }
    const unsigned shader = self->gl.CreateShader(GL_COMPUTE_SHADER);
    int32_t compiled = 0;
    self->gl.ShaderSource(shader, 1, &text, &length);
    self->gl.CompileShader(shader);
    self->gl.GetShaderiv(shader, GL_COMPILE_STATUS, &compiled);
    kw_status status = compiled ? KW_OK : build_failed(self, self->gl.GetShaderInfoLog, shader);
    if (compiled) {
        self->gl.AttachShader(program->name, shader);
        self->gl.LinkProgram(program->name);
        self->gl.DetachShader(program->name, shader);
        if (!program_value(self, program, GL_LINK_STATUS)) {
            status = build_failed(self, self->gl.GetProgramInfoLog, program->name);
        }
    }
    self->gl.DeleteShader(shader);
    return status;
}

static kw_status inspect(const gles_device *self, gles_program *program)
{
    static const unsigned wanted = GL_LOCATION;
    int32_t count = 0;
    self->gl.GetProgramiv(program->name, GL_COMPUTE_WORK_GROUP_SIZE, (int32_t *)program->local);
    self->gl.GetProgramInterfaceiv(program->name, GL_UNIFORM, GL_ACTIVE_RESOURCES, &count);
    for (int32_t i = 0; i < count; i++) {
        int32_t location = -1;
        self->gl.GetProgramResourceiv(program->name, GL_UNIFORM, (unsigned)i, 1, &wanted, 1, NULL, &location);
        if (location >= 0 && location < KW_MOST_ARGUMENTS) program->has_uniform[location] = 1;
    }
    return checked(self, "build a program");
}

static void gles_free_program(kw_device *device, kw_program *program)
{
    gles_device *const self = (gles_device *)device;
    if (program && enter(self) == KW_OK) self->gl.DeleteProgram(((gles_program *)program)->name);
    free(program);
}

static kw_status gles_build(kw_device *device, const kw_source *source, kw_program **program)
{
    gles_device *const self = (gles_device *)device;
    KW_TRY(enter(self));
    gles_program *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    own->name = self->gl.CreateProgram();
    self->gl.ProgramParameteri(own->name, GL_PROGRAM_BINARY_RETRIEVABLE_HINT, 1);
    own->base.from_binary = load_binary(self, source, own);
    kw_status status = own->base.from_binary ? KW_OK : compile(self, source, own);
    if (status == KW_OK) status = inspect(self, own);
    if (status == KW_OK) {
        *program = &own->base;
    } else {
        take_error(self);
        gles_free_program(device, &own->base);
    }
    return status;
}

static kw_status gles_binary(kw_device *device, kw_program *program, kw_bytes *binary)
{
    gles_device *const self = (gles_device *)device;
    const gles_program *const own = (gles_program *)program;
    KW_TRY(enter(self));
    const int32_t size = program_value(self, own, GL_PROGRAM_BINARY_LENGTH);
    unsigned *const format = kw_new(device->error, sizeof *format + (size_t)size, 1);
    int length = 0;
    if (!format) return KW_OUT_OF_MEMORY;
    if (size > 0) self->gl.GetProgramBinary(own->name, size, &length, format, format + 1);
    *binary = (kw_bytes){ format, take_error(self) || length <= 0 ? 0 : sizeof *format + (size_t)length };
    return KW_OK;
}

/* ---- Chains ---- */

static kw_status bind_step(const gles_device *self, const kw_launch *launch, gles_step *step)
{
    step->bound = 0;
    step->buffers = kw_count_arguments(launch, KW_BUFFER);
    KW_TRY(kw_check_dispatch(self->base.error, &self->limits, launch, ((gles_program *)launch->program)->local));
    for (uint32_t i = 0, unit = step->buffers; i < launch->argument_count; i++) {
        const kw_argument *const argument = &launch->arguments[i];
        if (argument->kind != KW_TEXELS) continue;
        if (!step->textures[i]) self->gl.GenTextures(1, &step->textures[i]);
        self->gl.ActiveTexture(GL_TEXTURE0 + unit++);
        self->gl.BindTexture(GL_TEXTURE_BUFFER, step->textures[i]);
        self->gl.TexBufferRangeEXT(GL_TEXTURE_BUFFER, argument->width == 2 ? GL_RGBA16F : GL_RGBA32F,
                                   name_of(argument->buffer), (intptr_t)argument->start, (intptr_t)argument->size);
        KW_TRY(checked(self, "make a texture"));
    }
    step->bound = 1;
    return KW_OK;
}

static void gles_free_chain(kw_device *device, kw_chain *chain)
{
    gles_device *const self = (gles_device *)device;
    gles_chain *const own = (gles_chain *)chain;
    if (!own) return;
    const int entered = enter(self) == KW_OK;
    for (uint32_t i = 0; i < chain->length; i++) {
        unsigned *const textures = own->steps[i].textures;
        if (entered && textures) self->gl.DeleteTextures((int)own->launches[i].argument_count, textures);
        free(textures);
    }
    free(own->steps);
    free(own->launches);
    free(own);
}

static kw_status fill_chain(gles_device *self, const kw_launch *launches, uint32_t count, gles_chain *chain)
{
    KW_TRY(enter(self));
    KW_TRY(kw_copy_launches(self->base.error, launches, count, &chain->launches));
    if (!(chain->steps = kw_new(self->base.error, count, sizeof *chain->steps))) return KW_OUT_OF_MEMORY;
    chain->base.length = count;
    for (uint32_t i = 0; i < count; i++) {
        gles_step *const step = &chain->steps[i];
        step->textures = kw_new(self->base.error, launches[i].argument_count, sizeof *step->textures);
        KW_TRY(step->textures ? bind_step(self, &chain->launches[i], step) : KW_OUT_OF_MEMORY);
    }
    return KW_OK;
}

static kw_status gles_record(kw_device *device, const kw_launch *launches, uint32_t count, kw_chain **chain)
{
    gles_chain *const own = kw_new(device->error, 1, sizeof *own);
    if (!own) return KW_OUT_OF_MEMORY;
    const kw_status status = fill_chain((gles_device *)device, launches, count, own);
    if (status == KW_OK) {
        *chain = &own->base;
    } else {
        gles_free_chain(device, &own->base);
    }
    return status;
}

static kw_status gles_bind(kw_device *device, kw_chain *chain, uint32_t launch, const kw_argument *arguments)
{
    gles_device *const self = (gles_device *)device;
    gles_chain *const own = (gles_chain *)chain;
    KW_TRY(enter(self));
    KW_TRY(kw_replace_arguments(device->error, own->launches, chain->length, launch, arguments));
    return bind_step(self, &own->launches[launch], &own->steps[launch]);
}

static void dispatch(const gles_device *self, const kw_launch *launch, const gles_step *step)
{
    const gl_functions *const gl = &self->gl;
    const gles_program *const program = (gles_program *)launch->program;
    unsigned binding = 0, unit = step->buffers, groups[3];
    int32_t location = 0;
    gl->UseProgram(program->name);
    for (uint32_t i = 0; i < launch->argument_count; i++) {
        const kw_argument *const argument = &launch->arguments[i];
        if (argument->kind == KW_BUFFER) {
            gl->BindBufferRange(GL_SHADER_STORAGE_BUFFER, binding++, name_of(argument->buffer),
                                (intptr_t)argument->start, (intptr_t)argument->size);
        } else if (argument->kind == KW_TEXELS) {
            gl->ActiveTexture(GL_TEXTURE0 + unit++);
            gl->BindTexture(GL_TEXTURE_BUFFER, step->textures[i]);
        } else {
            if (program->has_uniform[location]) gl->Uniform1i(location, (int32_t)argument->value);
            location++;
        }
    }
    for (int axis = 0; axis < 3; axis++) groups[axis] = (unsigned)(launch->grid[axis] / launch->local[axis]);
    /* The barrier before a launch covers only storage buffers, so that launches without a texture pay for no more. */
    if (unit > step->buffers) gl->MemoryBarrier(GL_TEXTURE_FETCH_BARRIER_BIT);
    gl->DispatchCompute(groups[0], groups[1], groups[2]);
}

static kw_status gles_replay(kw_device *device, kw_chain *chain)
{
    gles_device *const self = (gles_device *)device;
    const gles_chain *const own = (gles_chain *)chain;
    KW_TRY(enter(self));
    for (uint32_t i = 0; i < chain->length; i++) {
        if (!own->steps[i].bound) return kw_fail(device->error, KW_INVALID, 0, "a launch failed to bind");
        if (i == 0 || own->launches[i].barrier) self->gl.MemoryBarrier(GL_SHADER_STORAGE_BARRIER_BIT);
        dispatch(self, &own->launches[i], &own->steps[i]);
        if (own->launches[i].flush) self->gl.Flush();
    }
    if (self->adopted) self->gl.MemoryBarrier(GL_ALL_BARRIER_BITS);
    return checked(self, "start a launch");
}

static kw_status gles_time(kw_device *device, kw_chain *chain, uint32_t repeats, double *seconds)
{
    return kw_time_by_clock(kw_gles(), device, chain, repeats, seconds);
}

const kw_api *kw_gles(void)
{
    static const kw_api api = {
        .name = "gles",
        .load = gles_load,
        .unload = gles_unload,
        .identify = gles_identify,
        .ask = gles_ask,
        .open = gles_open,
        .adopt = gles_adopt,
        .close = gles_close,
        .leave_thread = gles_leave_thread,
        .allocate = gles_allocate,
        .wrap = gles_wrap,
        .free_buffer = gles_free_buffer,
        .write = gles_write,
        .read = gles_read,
        .copy = gles_copy,
        .build = gles_build,
        .binary = gles_binary,
        .free_program = gles_free_program,
        .record = gles_record,
        .bind = gles_bind,
        .replay = gles_replay,
        .time = gles_time,
        .free_chain = gles_free_chain,
        .flush = gles_flush,
        .finish = gles_finish,
    };
    return &api;
}
