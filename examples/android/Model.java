package com.example.model;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** An exported model with one input and one output. Any thread may use it. */
public final class Model implements AutoCloseable {
    static {
        System.loadLibrary("model_jni");
    }

    private long handle;

    /**
     * Compiles the kernels or loads them from the cache, so keep it off the main thread.
     *
     * @param weights a direct buffer with the content of model_weights.bin, or null for those that are built in
     * @throws IOException if no device can run the model, with the reason for each one that was tried
     */
    public Model(File cacheFolder, ByteBuffer weights) throws IOException {
        handle = open(cacheFolder.getPath(), weights);
    }

    public static ByteBuffer newInput() {
        return ByteBuffer.allocateDirect(inputBytes()).order(ByteOrder.nativeOrder());
    }

    public static ByteBuffer newOutput() {
        return ByteBuffer.allocateDirect(outputBytes()).order(ByteOrder.nativeOrder());
    }

    /** Reads and writes the buffers from their start, whatever their position. */
    public synchronized void infer(ByteBuffer input, ByteBuffer output) {
        infer(handle, input, output);
    }

    /** The device that the running kernels were made for, or "safe default". */
    public synchronized String variant() {
        return variant(handle);
    }

    @Override
    public synchronized void close() {
        destroy(handle);
        handle = 0;
    }

    private static native long open(String cacheFolder, ByteBuffer weights) throws IOException;

    private static native void infer(long handle, ByteBuffer input, ByteBuffer output);

    private static native String variant(long handle);

    private static native void destroy(long handle);

    private static native int inputBytes();

    private static native int outputBytes();
}
