"""The part of the public API for programs that embed partialout.

The command and the app import only these modules and the names in `partialout` itself.
"""
