"""Runs multi-process jobs on the real libnccl, with a stand-in for the GPU. docs/testing.md describes it."""
