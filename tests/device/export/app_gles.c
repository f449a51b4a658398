/* An application with its own context and buffers: app_gles IN.bin OUT.bin */
#define EGL_NO_X11
#include <EGL/egl.h>
#include <EGL/eglext.h>
#include <GLES3/gl31.h>

#include "app.h"
#include "net.h"

static GLuint make_buffer(size_t size, const void *data)
{
    GLuint name;
    glGenBuffers(1, &name);
    glBindBuffer(GL_ARRAY_BUFFER, name);
    glBufferData(GL_ARRAY_BUFFER, (GLsizeiptr)((size + 15) / 16 * 16), NULL, GL_DYNAMIC_COPY);
    if (data) glBufferSubData(GL_ARRAY_BUFFER, 0, (GLsizeiptr)size, data);
    return name;
}

int main(int argc, char **argv)
{
    const EGLint version[] = { EGL_CONTEXT_CLIENT_VERSION, 3, EGL_NONE };
    const EGLDisplay display = eglGetPlatformDisplay(EGL_PLATFORM_SURFACELESS_MESA, NULL, NULL);
    net_instance *net, *apart;
    CHECK(argc == 3 && eglInitialize(display, NULL, NULL));
    const EGLContext context = eglCreateContext(display, EGL_NO_CONFIG_KHR, EGL_NO_CONTEXT, version);
    CHECK(net_create(NULL, &net, NULL) == NET_INVALID && !net);
    CHECK(eglMakeCurrent(display, EGL_NO_SURFACE, EGL_NO_SURFACE, context));
    CHECK(net_create(NULL, &net, NULL) == NET_OK);

    float *const x = read_file(argv[1], NET_INPUT_0_BYTES), *const y = malloc(NET_OUTPUT_0_BYTES);
    const GLuint input = make_buffer(NET_INPUT_0_BYTES, x), small = make_buffer(1, NULL);
    CHECK(net_run(net, input, small) == NET_INVALID && strstr(net_message(net), "has 16 bytes"));
    for (int turn = 0; turn < 2; turn++) CHECK(net_run(net, input, make_buffer(NET_OUTPUT_0_BYTES, NULL)) == NET_OK);

    /* An instance with a context of its own leaves ours as it was. */
    CHECK(net_open(NULL, &apart, NULL) == NET_OK && net_infer(apart, x, y) == NET_OK);
    CHECK(net_run(apart, input, small) == NET_INVALID);
    CHECK(net_destroy(apart) == 0 && eglGetCurrentContext() == context);

    const void *const result = glMapBufferRange(GL_ARRAY_BUFFER, 0, NET_OUTPUT_0_BYTES, GL_MAP_READ_BIT);
    CHECK(result && memcmp(result, y, NET_OUTPUT_0_BYTES) == 0);
    write_file(argv[2], result, NET_OUTPUT_0_BYTES);
    CHECK(net_destroy(net) == 0 && glIsBuffer(input) && glGetError() == GL_NO_ERROR);
    return 0;
}
