"""Stands in for Skylib's bzl_library, which Bazel's own toolchains load."""

def bzl_library(name, srcs = [], **_kwargs):
    native.filegroup(name = name, srcs = srcs)
