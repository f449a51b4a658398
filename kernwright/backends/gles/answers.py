"""Puts a description's questions to an OpenGL ES driver in this process."""

import ctypes
import os
import threading
from collections.abc import Iterable

from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.description import NVIDIA_KILOBYTES, NVIDIA_MULTIPROCESSORS, VENDOR, Description, describe
from kernwright.backends.gles.egl import OPENGL_API, Display
from kernwright.backends.gles.functions import Functions, GLError, take_error
from kernwright.backends.questions import Answers, Question, Topic


def described(queue: Queue) -> Description | None:
    def ask(questions: Iterable[Question]) -> Answers:
        return queue.run(lambda: _ask_with_desktop(queue.display, questions), waits=True)

    try:
        return describe(ask, os.cpu_count() or 1)
    finally:
        queue.leave_thread()


def _ask_with_desktop(display: Display, questions: Iterable[Question]) -> Answers:
    """NVIDIA's extensions for the size of a device may show only in desktop OpenGL."""
    answers = _ask(display.gl, questions)
    missing = [question for question in (NVIDIA_MULTIPROCESSORS, NVIDIA_KILOBYTES) if not answers.number(question)]
    if missing and "NVIDIA" in answers.text(VENDOR):
        asker = threading.Thread(target=lambda: answers.update(_ask_desktop(display, missing)))
        asker.start()
        asker.join()
    return answers


def _ask_desktop(display: Display, questions: Iterable[Question]) -> Answers:
    """Needs a thread of its own, whose context and API it may change."""
    try:
        context = display.new_context(api=OPENGL_API)
    except GLError:
        return Answers()
    display.egl.BindAPI(OPENGL_API)
    answers = _ask(display.gl, questions) if display.make_current(context) else Answers()
    display.release()
    display.egl.DestroyContext(display.handle, context.handle)
    return answers


def _ask(gl: Functions, questions: Iterable[Question]) -> Answers:
    answers = Answers({question: _answer(gl, question) for question in questions})
    take_error(gl)  # A driver that does not know a name leaves the 0 in place.
    return answers


def _answer(gl: Functions, question: Question) -> bytes:
    topic, name, detail = question
    if topic == Topic.GL_STRING:
        return bytes(gl.GetString(name) or b"")
    value = ctypes.c_int64() if topic == Topic.GL_INTEGER64 else ctypes.c_int32()
    if topic == Topic.GL_PRECISION:
        gl.GetShaderPrecisionFormat(name, detail, (ctypes.c_int * 2)(), ctypes.byref(value))
    elif topic == Topic.GL_INDEXED_INTEGER:
        gl.GetIntegeri_v(name, detail, ctypes.byref(value))
    else:
        (gl.GetInteger64v if topic == Topic.GL_INTEGER64 else gl.GetIntegerv)(name, ctypes.byref(value))
    return bytes(value)
