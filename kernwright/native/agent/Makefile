# Builds Kernwright's agent. It needs only a C99 compiler, since drivers are loaded at run time.
#
#   make                                     for this machine
#   make CC=aarch64-linux-gnu-gcc            for a 64-bit Arm board
#   make CC=aarch64-linux-android26-clang    for Android, with the NDK's compilers on the PATH

CFLAGS ?= -std=c99 -O2 -Wall -Wextra
OBJECTS = main.o commands.o compare.o objects.o wire.o runtime.o opencl.o vulkan.o gles.o

kernwright-agent: $(OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(OBJECTS) -ldl $(LDLIBS)

$(OBJECTS): $(wildcard *.h)

clean:
	rm -f kernwright-agent $(OBJECTS)

.PHONY: clean
