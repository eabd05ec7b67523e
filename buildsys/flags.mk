# What the C library and the Python extension compile with. core.py reads this too, so each line is
# a plain assignment.
CORE_CFLAGS = -std=c11 -O2 -fPIC -fvisibility=hidden -ffp-contract=off
CORE_NVCCFLAGS = -std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden
DEFAULT_ARCHITECTURES = 7.5 8.0 9.0 10.0 12.0
