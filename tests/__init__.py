import os

# Triton decides when it is imported whether it compiles or interprets.
if "TOKENMILL_TEST_DEVICE" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
