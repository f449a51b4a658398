# Builds libmodel_jni.so from an export that is named "model". docs/android.md says how to use it.
cmake_minimum_required(VERSION 3.13)
project(model_jni LANGUAGES C)

set(MODEL_FOLDER "${CMAKE_CURRENT_SOURCE_DIR}/model" CACHE PATH "The folder that kernwright export wrote")
add_subdirectory("${MODEL_FOLDER}" model)

add_library(model_jni SHARED model_jni.c)
target_link_libraries(model_jni PRIVATE kernwright::model)
# Android 15 runs on devices with pages of 16 KB, which the NDK allows for by itself only from release 28.
target_link_options(model_jni PRIVATE "-Wl,-z,max-page-size=16384")
