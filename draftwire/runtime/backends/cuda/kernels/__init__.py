"""The Triton kernels. None lets the other positions of a pass decide the order of a sum.

An argument that varies between passes is never specialised on, so nothing compiles in the middle of a request.
"""

UNFUSED = {"enable_fp_fusion": False}
"""For each launch: the compiler might fuse a product and a sum in one row of a tile and not in the next."""
