"""MPS's rules on any machine, with real values from the CPU.

A device tensor wraps a CPU tensor. Python sees it on "mps:0", so libraries take their MPS
branches. C++ sees it on a carrier device, because autograd aborts on an "mps" that is not there.
This package needs torch's private APIs throughout.
"""
