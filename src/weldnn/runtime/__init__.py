"""The CUDA driver, and the execution of a plan with its cubins. Nothing here imports Triton."""
