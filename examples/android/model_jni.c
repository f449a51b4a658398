/* The native half of Model.java, for a model with one input and one output. */
#include <jni.h>
#include <stdlib.h>

#include "model.h"

#define METHOD(result, name) JNIEXPORT result JNICALL Java_com_example_model_Model_##name

static void throw_new(JNIEnv *env, const char *type, const char *message)
{
    const jclass found = (*env)->FindClass(env, type);
    if (found) (*env)->ThrowNew(env, found, message);
}

/* NULL, with an exception pending, unless the buffer is direct and has at least so many bytes. */
static void *memory_of(JNIEnv *env, jobject buffer, size_t least)
{
    void *const memory = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
    if (memory && (size_t)(*env)->GetDirectBufferCapacity(env, buffer) >= least) return memory;
    throw_new(env, "java/lang/IllegalArgumentException", "expected a direct buffer that is large enough");
    return NULL;
}

static model_instance *instance_of(jlong handle)
{
    return (model_instance *)(intptr_t)handle;
}

METHOD(jlong, open)(JNIEnv *env, jclass type, jstring cache_folder, jobject weights)
{
    model_options options = { .cache_folder = NULL };
    model_instance *instance;
    char *log;
    (void)type;
    if (weights) {
        if (!(options.weights = memory_of(env, weights, 0))) return 0;
        options.weights_bytes = (size_t)(*env)->GetDirectBufferCapacity(env, weights);
    }
    if (!(options.cache_folder = (*env)->GetStringUTFChars(env, cache_folder, NULL))) return 0;
    const model_status status = model_open(&options, &instance, &log);
    (*env)->ReleaseStringUTFChars(env, cache_folder, options.cache_folder);
    if (status != MODEL_OK) throw_new(env, "java/io/IOException", log ? log : "there is not enough memory");
    free(log);
    return (jlong)(intptr_t)instance;
}

METHOD(void, infer)(JNIEnv *env, jclass type, jlong handle, jobject input, jobject output)
{
    const void *const x = memory_of(env, input, MODEL_INPUT_0_BYTES);
    void *const y = x ? memory_of(env, output, MODEL_OUTPUT_0_BYTES) : NULL;
    (void)type;
    if (y && model_infer(instance_of(handle), x, y) != MODEL_OK) {
        throw_new(env, "java/lang/IllegalStateException", model_message(instance_of(handle)));
    }
}

METHOD(jstring, variant)(JNIEnv *env, jclass type, jlong handle)
{
    (void)type;
    return (*env)->NewStringUTF(env, model_describe(instance_of(handle)).variant);
}

METHOD(void, destroy)(JNIEnv *env, jclass type, jlong handle)
{
    (void)env, (void)type;
    model_destroy(instance_of(handle));
}

METHOD(jint, inputBytes)(JNIEnv *env, jclass type)
{
    (void)env, (void)type;
    return (jint)MODEL_INPUT_0_BYTES;
}

METHOD(jint, outputBytes)(JNIEnv *env, jclass type)
{
    (void)env, (void)type;
    return (jint)MODEL_OUTPUT_0_BYTES;
}
