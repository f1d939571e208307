"""Backward compatibility with release 0.1.0: its stored runs (format version 1) and its manual.

The tests use only the command line, the names that the 0.1 manual shows, and the stored files. The expected values
are outputs of 0.1.0: if a test fails, fix the package. New settings, keys and columns pass; renamed ones fail.
"""
