"""Stands in for rules_cc, which Bazel's own toolchains load, with the rules built into Bazel 7."""

cc_binary = native.cc_binary
cc_library = native.cc_library
cc_proto_library = native.cc_proto_library
cc_toolchain = native.cc_toolchain
cc_toolchain_suite = native.cc_toolchain_suite
